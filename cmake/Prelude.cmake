# Embeds the device prelude in hocket_emit as one string.
set(prelude "")
foreach(part numbers atomics registers memory asynchrony probes)
  set(path ${PROJECT_SOURCE_DIR}/src/emit/prelude/${part}.cuh)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${path})
  file(READ ${path} text)
  string(APPEND prelude "${text}\n")
endforeach()
file(CONFIGURE OUTPUT generated/prelude.cpp @ONLY CONTENT "#include \"emit/prelude.hpp\"
std::string_view hocket::prelude() { return R\"prelude(@prelude@)prelude\"; }
")
target_sources(hocket_emit PRIVATE ${PROJECT_BINARY_DIR}/generated/prelude.cpp)
