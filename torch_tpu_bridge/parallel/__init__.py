"""Devices and hosts: the mesh, how arrays are partitioned over it, pipeline stages, and multi-host coordination."""
