add_library(hocket_options INTERFACE)
target_include_directories(hocket_options INTERFACE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(hocket_options INTERFACE hocket_fmt)
# The interpreter and the emulator promise unfused floating-point arithmetic.
target_compile_options(hocket_options INTERFACE -Wall -Wextra -Wno-missing-field-initializers -ffp-contract=off
                                                $<$<BOOL:${HOCKET_WERROR}>:-Werror>)

# Makes the library hocket_<name> from src/<name>.
function(hocket_component name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" USES)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/src/${name}/*.cpp)
  list(TRANSFORM arg_USES PREPEND hocket_)
  add_library(hocket_${name} STATIC ${sources})
  target_link_libraries(hocket_${name} PUBLIC hocket_options ${arg_USES})
endfunction()
