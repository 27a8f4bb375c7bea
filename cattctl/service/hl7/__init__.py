"""HL7 v2 over MLLP: orders come in through `listener` and `intake`, and results go out through `sender`."""
