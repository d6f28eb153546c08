handler: object
