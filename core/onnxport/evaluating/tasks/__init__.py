"""For each kind of answer: how its labelled data is read, and its metrics."""
