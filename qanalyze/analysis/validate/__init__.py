"""What happens to accuracy: the float model beside a quantized one, on the user's own metric."""
