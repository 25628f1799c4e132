if(KVPOOL_PYTHON)
  nanobind_add_module(kvpool_floor NOSTRIP NOMINSIZE NB_DOMAIN kvpool_floor NB_SUPPRESS_WARNINGS
    floor.cpp core.cpp machine.cpp)
  target_link_libraries(kvpool_floor PRIVATE kvpool_backends)
  install(TARGETS kvpool_floor LIBRARY DESTINATION .)
endif()
