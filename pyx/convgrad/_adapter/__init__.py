"""What the adapters share, whatever their framework: the switch, the report and the check of versions."""
