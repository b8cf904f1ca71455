"""What any server needs and kvhome's logic does not care about: addresses, TLS, tasks and YAML."""
