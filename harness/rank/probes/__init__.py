"""Programs that gather evidence for checks that need no training script."""
