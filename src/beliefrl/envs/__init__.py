"""Task families, and descriptions of them that outlive their code."""
