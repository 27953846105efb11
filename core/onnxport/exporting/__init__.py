"""The export stage: torch's two exporters behind one protocol, and the rewrites that help them."""
