"""`compare`: where does a model that is already quantized go wrong?"""
