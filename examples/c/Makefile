# In an active environment that has convgrad: make && ./gradients out.bin

PYTHON ?= python3
python_setting = $(shell $(PYTHON) -c 'import sysconfig; print(sysconfig.get_config_var("$(1)"))')
CONVGRAD_INCLUDE := $(shell $(PYTHON) -c 'import convgrad; print(convgrad.get_include())')

CFLAGS += -O2 -Wall -Wextra -pthread -I"$(CONVGRAD_INCLUDE)" -I"$(call python_setting,INCLUDEPY)"
LIBDIR := $(call python_setting,LIBDIR)
LDFLAGS += -L"$(LIBDIR)" -Wl,-rpath,"$(LIBDIR)" -L"$(call python_setting,LIBPL)" $(call python_setting,LINKFORSHARED)
LDLIBS += -lpython$(call python_setting,LDVERSION) $(call python_setting,LIBS) $(call python_setting,SYSLIBS)

gradients: gradients.c
