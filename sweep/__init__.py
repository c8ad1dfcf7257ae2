"""The command line, the plan, the Ray actors and the run directory."""
