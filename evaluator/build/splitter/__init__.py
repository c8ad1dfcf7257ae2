"""Splits a .cu file for the fast build: its kernels go to nvcc, and the code that uses torch to g++."""
