"""Playing a policy in compiled and in Python environments."""
