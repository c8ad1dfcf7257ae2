"""What is copied beside an exported kernel. Nothing here may import kernelsweep."""
