"""What limits a kernel: profiles, the roofline, machine code, the sanitizer and energy."""
