"""ROI heads, mask heads and ROI pooling."""
