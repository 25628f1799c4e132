if(KVPOOL_PYTHON)
  nanobind_add_module(kvpool_floor NOMINSIZE NB_DOMAIN kvpool_floor NB_SUPPRESS_WARNINGS floor.cpp)
  install(TARGETS kvpool_floor LIBRARY DESTINATION .)
endif()
