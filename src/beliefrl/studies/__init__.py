"""Many runs from one file: checking it, running what is missing, and gathering the results."""
