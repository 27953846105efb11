"""Graph clean-up, run where a crash cannot cost the export."""
