"""Runs the tests and the benchmarks on this machine, and writes a report with plots."""
