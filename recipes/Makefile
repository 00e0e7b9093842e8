# Builds app, and app.fast from it.

RELACE ?= relace
CFLAGS ?= -O2
LDFLAGS += -Wl,--emit-relocs

app.fast: app typical-input.txt
	$(RELACE) optimize $< -o $@ -- {} typical-input.txt

app: app.c
