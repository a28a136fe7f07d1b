# Gives a target the function hocket::<name>, declared in the header, which returns these files of src/ as one string.
function(hocket_embed target header name)
  set(whole "")
  foreach(part IN LISTS ARGN)
    set(path ${PROJECT_SOURCE_DIR}/src/${part})
    set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${path})
    file(READ ${path} text)
    string(APPEND whole "${text}\n")
  endforeach()
  file(CONFIGURE OUTPUT generated/${name}.cpp @ONLY CONTENT "#include \"@header@\"
std::string_view hocket::@name@() { return R\"embedded(@whole@)embedded\"; }
")
  target_sources(${target} PRIVATE ${PROJECT_BINARY_DIR}/generated/${name}.cpp)
endfunction()

set(prelude numbers atomics registers memory asynchrony printing probes)
list(TRANSFORM prelude REPLACE ".+" "emit/prelude/\\0.cuh")
hocket_embed(hocket_emit emit/prelude.hpp prelude ${prelude})
hocket_embed(hocket_emit emit/prelude.hpp tensor_memory_prelude emit/prelude/tensor_memory.cuh)

hocket_embed(hocket_export export/texts.hpp interface_text export/interface.h)
hocket_embed(hocket_export export/texts.hpp launcher_text runtime/grids.h runtime/overlaps.h export/checksum.h
             export/launcher.h)
