"""Tools that explain a kernel: profile, roofline, disassembly, sanitizer."""
