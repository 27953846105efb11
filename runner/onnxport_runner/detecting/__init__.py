"""From a detector's outputs to its detections: reading, suppressing and masking them."""
