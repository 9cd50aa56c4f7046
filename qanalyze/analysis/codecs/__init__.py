"""Which codec suits these tensors?"""
