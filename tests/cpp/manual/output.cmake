# Runs EXAMPLE. What it prints must be one whole block of PAGE.
execute_process(COMMAND ${EXAMPLE} OUTPUT_VARIABLE printed COMMAND_ERROR_IS_FATAL ANY)
file(READ ${PAGE} page)
string(FIND "${page}" "prints:\n\n```\n${printed}```\n" at)
if(at EQUAL -1)
  message(FATAL_ERROR "${PAGE} does not show what ${EXAMPLE} prints:\n${printed}")
endif()
