"""Attack plugins, one file each. The harness finds them through entry points."""
