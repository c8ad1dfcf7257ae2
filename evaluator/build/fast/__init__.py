"""The fast build, which avoids compiling torch's headers for each submission."""
