"""Slides in an S3 bucket or a DICOMweb archive. Start with `stores`.

`address` reads a URL. `s3` and `dicomweb` each say what a slide is made of and stream its files, and `downloads` keeps
those within the disk budget. Each library is imported only when its kind of store is first asked.
"""
