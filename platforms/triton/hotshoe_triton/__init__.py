"""What the GPU plugins share: Triton kernels, and runners that replay small steps as graphs.

A vendor's entry point uses `hotshoe_triton.probe`, which imports neither torch nor triton. Its platform subclasses
`hotshoe_triton.platform.TritonPlatform`.
"""
