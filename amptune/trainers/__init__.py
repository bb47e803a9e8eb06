"""What is particular to transformers, accelerate and Lightning. None of them is a dependency.

A file's `adapt` is called once a script has imported that library, and `settings` words a result for it.
"""
