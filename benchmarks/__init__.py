"""Each module measures one part of nlpdl beside its peers. Run them with `make bench`."""
