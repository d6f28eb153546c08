"""What the tests share: the float64 reference, array builders, tables of cases and checks."""
