"""What the step `generate` does: it scores, chooses and reads one token after another."""
