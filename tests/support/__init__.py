from hypothesis import settings

# Here, since a test on the recording driver has a process of its own, which reads no conftest.py.
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")
