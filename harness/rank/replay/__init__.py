"""What recording and replaying have in common: the recording itself, and how a loss weighs its terms."""
