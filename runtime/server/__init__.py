"""`deltafold serve`: the OpenAI protocol on an engine.

Three kinds of thread share the work. The main thread steps the engine. An event loop speaks HTTP and turns tokens into
text. A small pool reads requests: it tokenises, decodes images and compiles grammars.
"""
