"""What the files beside a candidate's weights do to its inputs and its outputs."""
