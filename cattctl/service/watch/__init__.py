"""The watcher of a folder, a bucket or an archive. Start with `watcher.watch`."""
