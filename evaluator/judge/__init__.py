"""The trusted process: makes inputs, runs the reference, compares and decides."""
