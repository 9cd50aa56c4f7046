"""Published methods that repair quantization error, one in each file."""
