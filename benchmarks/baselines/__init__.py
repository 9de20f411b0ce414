"""The systems that RCE is compared with."""
