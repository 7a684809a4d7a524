"""The contracts that everything else meets: trials, policies, methods and collectors."""
