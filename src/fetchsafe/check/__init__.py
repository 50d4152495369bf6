"""The one check path: size, digest and format in, findings out. It writes nothing."""
