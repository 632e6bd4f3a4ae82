"""A loss and its data as the methods see them: one flat vector, and samples made of chunks.

Users' data is checked and opened here, and every estimate of the loss is made here.
"""
