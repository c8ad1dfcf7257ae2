"""Each module here is frozen as text into its format's problems; `adapting.py` says what it defines."""
