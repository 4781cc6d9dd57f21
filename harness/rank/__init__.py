"""All that runs inside a rank."""
