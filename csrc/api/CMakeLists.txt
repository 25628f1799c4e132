# kvpool::core, the public target: its headers, and one archive that holds the books too.
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
file(GLOB headers CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/csrc/include/kvpool/*.h)
add_library(kvpool_api STATIC ${sources} $<TARGET_OBJECTS:kvpool_core>)
add_library(kvpool::core ALIAS kvpool_api)
add_dependencies(kvpool_api kvpool_core)
set_target_properties(kvpool_api PROPERTIES EXPORT_NAME core OUTPUT_NAME kvpool)
target_include_directories(kvpool_api PRIVATE ..)
target_sources(kvpool_api PUBLIC FILE_SET HEADERS BASE_DIRS ${PROJECT_SOURCE_DIR}/csrc/include
  FILES ${headers})
target_compile_features(kvpool_api PUBLIC cxx_std_20)
target_link_libraries(kvpool_api PRIVATE Threads::Threads)
if(KVPOOL_SANITIZE)
  # An instrumented archive does not link without its runtime.
  target_link_options(kvpool_api INTERFACE -fsanitize=${KVPOOL_SANITIZE})
endif()

if(KVPOOL_INSTALL)
  include(GNUInstallDirs)
  include(CMakePackageConfigHelpers)
  set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/kvpool)
  install(TARGETS kvpool_api EXPORT kvpool-targets FILE_SET HEADERS
    INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
  install(EXPORT kvpool-targets NAMESPACE kvpool:: DESTINATION ${package_dir})
  write_basic_package_version_file(kvpool-config-version.cmake COMPATIBILITY SameMajorVersion)
  install(FILES kvpool-config.cmake ${CMAKE_CURRENT_BINARY_DIR}/kvpool-config-version.cmake
    DESTINATION ${package_dir})
endif()
