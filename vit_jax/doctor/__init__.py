"""Trying a machine before a run is trusted to it. docs/doctor.md lists the checks."""
