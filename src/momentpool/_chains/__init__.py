"""Finds batch norm, ReLU and pooling in a model, and runs them as a fused block.

A chain is a sequence of stages, each of which takes only the previous stage's output, which nothing else reads: the
children of an `nn.Sequential`, or calls such as `self.pool(F.relu(self.bn(x)))` in a method. Source analysis finds
the chains. Which stages are fused is decided at each call, so hooks and layers that are added later are respected.
"""
