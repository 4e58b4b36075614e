"""Objects: connected components, their measures, and detections."""
