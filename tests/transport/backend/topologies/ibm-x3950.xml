<?xml version="1.0" encoding="UTF-8"?>
<!DOCTYPE topology SYSTEM "hwloc2.dtd">
<topology version="2.0">
  <object type="Machine" os_index="0" cpuset="0xffffffff,0xffffffff,0xffffffff" complete_cpuset="0xffffffff,0xffffffff,0xffffffff" allowed_cpuset="0xffffffff,0xffffffff,0xffffffff" nodeset="0x0000000f" complete_nodeset="0x0000000f" allowed_nodeset="0x0000000f" gp_index="1">
    <info name="DMIProductName" value="IBM 3850 M2 / x3950 M2 -[72336SG]-"/>
    <info name="DMIProductVersion" value=""/>
    <info name="DMIBoardVendor" value="IBM"/>
    <info name="DMIBoardName" value="Node1 Processor Card"/>
    <info name="DMIBoardVersion" value=""/>
    <info name="DMIBoardAssetTag" value=""/>
    <info name="DMIChassisVendor" value="IBM"/>
    <info name="DMIChassisType" value="17"/>
    <info name="DMIChassisVersion" value=""/>
    <info name="DMIChassisAssetTag" value="        "/>
    <info name="DMIBIOSVendor" value="IBM"/>
    <info name="DMIBIOSVersion" value="-[A3E164AUS-1.11]-"/>
    <info name="DMIBIOSDate" value="04/01/2009"/>
    <info name="DMISysVendor" value="IBM"/>
    <info name="Backend" value="Linux"/>
    <info name="OSName" value="Linux"/>
    <info name="OSRelease" value="2.6.32-5-amd64"/>
    <info name="OSVersion" value="#1 SMP Tue Jun 14 09:42:28 UTC 2011"/>
    <info name="HostName" value="bertha"/>
    <info name="Architecture" value="x86_64"/>
    <object type="Group" cpuset="0x00ffffff" complete_cpuset="0x00ffffff" nodeset="0x00000001" complete_nodeset="0x00000001" gp_index="418" kind="1001" subkind="0">
      <object type="NUMANode" os_index="0" cpuset="0x00ffffff" complete_cpuset="0x00ffffff" nodeset="0x00000001" complete_nodeset="0x00000001" gp_index="2" local_memory="51269931008">
        <page_type size="4096" count="12517073"/>
        <page_type size="2097152" count="0"/>
      </object>
      <object type="Package" os_index="1" cpuset="0x00111111" complete_cpuset="0x00111111" nodeset="0x00000001" complete_nodeset="0x00000001" gp_index="3">
        <object type="L3Cache" cpuset="0x00111111" complete_cpuset="0x00111111" nodeset="0x00000001" complete_nodeset="0x00000001" gp_index="4" cache_size="16777216" depth="3" cache_linesize="64" cache_associativity="16" cache_type="0">
          <object type="L2Cache" cpuset="0x00000011" complete_cpuset="0x00000011" nodeset="0x00000001" complete_nodeset="0x00000001" gp_index="5" cache_size="3145728" depth="2" cache_linesize="64" cache_associativity="12" cache_type="0">
            <object type="L1Cache" cpuset="0x00000001" complete_cpuset="0x00000001" nodeset="0x00000001" complete_nodeset="0x00000001" gp_index="6" cache_size="32768" depth="1" cache_linesize="64" cache_associativity="8" cache_type="1">
              <object type="Core" os_index="0" cpuset="0x00000001" complete_cpuset="0x00000001" nodeset="0x00000001" complete_nodeset="0x00000001" gp_index="7">
                <object type="PU" os_index="0" cpuset="0x00000001" complete_cpuset="0x00000001" nodeset="0x00000001" complete_nodeset="0x00000001" gp_index="8"/>
              </object>
            </object>
            <object type="L1Cache" cpuset="0x00000010" complete_cpuset="0x00000010" nodeset="0x00000001" complete_nodeset="0x00000001" gp_index="9" cache_size="32768" depth="1" cache_linesize="64" cache_associativity="8" cache_type="1">
              <object type="Core" os_index="1" cpuset="0x00000010" complete_cpuset="0x00000010" nodeset="0x00000001" complete_nodeset="0x00000001" gp_index="10">
                <object type="PU" os_index="4" cpuset="0x00000010" complete_cpuset="0x00000010" nodeset="0x00000001" complete_nodeset="0x00000001" gp_index="11"/>
              </object>
            </object>
          </object>
          <object type="L2Cache" cpuset="0x00001100" complete_cpuset="0x00001100" nodeset="0x00000001" complete_nodeset="0x00000001" gp_index="12" cache_size="3145728" depth="2" cache_linesize="64" cache_associativity="12" cache_type="0">
            <object type="L1Cache" cpuset="0x00000100" complete_cpuset="0x00000100" nodeset="0x00000001" complete_nodeset="0x00000001" gp_index="13" cache_size="32768" depth="1" cache_linesize="64" cache_associativity="8" cache_type="1">
              <object type="Core" os_index="2" cpuset="0x00000100" complete_cpuset="0x00000100" nodeset="0x00000001" complete_nodeset="0x00000001" gp_index="14">
                <object type="PU" os_index="8" cpuset="0x00000100" complete_cpuset="0x00000100" nodeset="0x00000001" complete_nodeset="0x00000001" gp_index="15"/>
              </object>
            </object>
            <object type="L1Cache" cpuset="0x00001000" complete_cpuset="0x00001000" nodeset="0x00000001" complete_nodeset="0x00000001" gp_index="16" cache_size="32768" depth="1" cache_linesize="64" cache_associativity="8" cache_type="1">
              <object type="Core" os_index="3" cpuset="0x00001000" complete_cpuset="0x00001000" nodeset="0x00000001" complete_nodeset="0x00000001" gp_index="17">
                <object type="PU" os_index="12" cpuset="0x00001000" complete_cpuset="0x00001000" nodeset="0x00000001" complete_nodeset="0x00000001" gp_index="18"/>
              </object>
            </object>
          </object>
          <object type="L2Cache" cpuset="0x00110000" complete_cpuset="0x00110000" nodeset="0x00000001" complete_nodeset="0x00000001" gp_index="19" cache_size="3145728" depth="2" cache_linesize="64" cache_associativity="12" cache_type="0">
            <object type="L1Cache" cpuset="0x00010000" complete_cpuset="0x00010000" nodeset="0x00000001" complete_nodeset="0x00000001" gp_index="20" cache_size="32768" depth="1" cache_linesize="64" cache_associativity="8" cache_type="1">
              <object type="Core" os_index="4" cpuset="0x00010000" complete_cpuset="0x00010000" nodeset="0x00000001" complete_nodeset="0x00000001" gp_index="21">
                <object type="PU" os_index="16" cpuset="0x00010000" complete_cpuset="0x00010000" nodeset="0x00000001" complete_nodeset="0x00000001" gp_index="22"/>
              </object>
            </object>
            <object type="L1Cache" cpuset="0x00100000" complete_cpuset="0x00100000" nodeset="0x00000001" complete_nodeset="0x00000001" gp_index="23" cache_size="32768" depth="1" cache_linesize="64" cache_associativity="8" cache_type="1">
              <object type="Core" os_index="5" cpuset="0x00100000" complete_cpuset="0x00100000" nodeset="0x00000001" complete_nodeset="0x00000001" gp_index="24">
                <object type="PU" os_index="20" cpuset="0x00100000" complete_cpuset="0x00100000" nodeset="0x00000001" complete_nodeset="0x00000001" gp_index="25"/>
              </object>
            </object>
          </object>
        </object>
      </object>
      <object type="Package" os_index="0" cpuset="0x00222222" complete_cpuset="0x00222222" nodeset="0x00000001" complete_nodeset="0x00000001" gp_index="26">
        <object type="L3Cache" cpuset="0x00222222" complete_cpuset="0x00222222" nodeset="0x00000001" complete_nodeset="0x00000001" gp_index="27" cache_size="16777216" depth="3" cache_linesize="64" cache_associativity="16" cache_type="0">
          <object type="L2Cache" cpuset="0x00000022" complete_cpuset="0x00000022" nodeset="0x00000001" complete_nodeset="0x00000001" gp_index="28" cache_size="3145728" depth="2" cache_linesize="64" cache_associativity="12" cache_type="0">
            <object type="L1Cache" cpuset="0x00000002" complete_cpuset="0x00000002" nodeset="0x00000001" complete_nodeset="0x00000001" gp_index="29" cache_size="32768" depth="1" cache_linesize="64" cache_associativity="8" cache_type="1">
              <object type="Core" os_index="0" cpuset="0x00000002" complete_cpuset="0x00000002" nodeset="0x00000001" complete_nodeset="0x00000001" gp_index="30">
                <object type="PU" os_index="1" cpuset="0x00000002" complete_cpuset="0x00000002" nodeset="0x00000001" complete_nodeset="0x00000001" gp_index="31"/>
              </object>
            </object>
            <object type="L1Cache" cpuset="0x00000020" complete_cpuset="0x00000020" nodeset="0x00000001" complete_nodeset="0x00000001" gp_index="32" cache_size="32768" depth="1" cache_linesize="64" cache_associativity="8" cache_type="1">
              <object type="Core" os_index="1" cpuset="0x00000020" complete_cpuset="0x00000020" nodeset="0x00000001" complete_nodeset="0x00000001" gp_index="33">
                <object type="PU" os_index="5" cpuset="0x00000020" complete_cpuset="0x00000020" nodeset="0x00000001" complete_nodeset="0x00000001" gp_index="34"/>
              </object>
            </object>
          </object>
          <object type="L2Cache" cpuset="0x00002200" complete_cpuset="0x00002200" nodeset="0x00000001" complete_nodeset="0x00000001" gp_index="35" cache_size="3145728" depth="2" cache_linesize="64" cache_associativity="12" cache_type="0">
            <object type="L1Cache" cpuset="0x00000200" complete_cpuset="0x00000200" nodeset="0x00000001" complete_nodeset="0x00000001" gp_index="36" cache_size="32768" depth="1" cache_linesize="64" cache_associativity="8" cache_type="1">
              <object type="Core" os_index="2" cpuset="0x00000200" complete_cpuset="0x00000200" nodeset="0x00000001" complete_nodeset="0x00000001" gp_index="37">
                <object type="PU" os_index="9" cpuset="0x00000200" complete_cpuset="0x00000200" nodeset="0x00000001" complete_nodeset="0x00000001" gp_index="38"/>
              </object>
            </object>
            <object type="L1Cache" cpuset="0x00002000" complete_cpuset="0x00002000" nodeset="0x00000001" complete_nodeset="0x00000001" gp_index="39" cache_size="32768" depth="1" cache_linesize="64" cache_associativity="8" cache_type="1">
              <object type="Core" os_index="3" cpuset="0x00002000" complete_cpuset="0x00002000" nodeset="0x00000001" complete_nodeset="0x00000001" gp_index="40">
                <object type="PU" os_index="13" cpuset="0x00002000" complete_cpuset="0x00002000" nodeset="0x00000001" complete_nodeset="0x00000001" gp_index="41"/>
              </object>
            </object>
          </object>
          <object type="L2Cache" cpuset="0x00220000" complete_cpuset="0x00220000" nodeset="0x00000001" complete_nodeset="0x00000001" gp_index="42" cache_size="3145728" depth="2" cache_linesize="64" cache_associativity="12" cache_type="0">
            <object type="L1Cache" cpuset="0x00020000" complete_cpuset="0x00020000" nodeset="0x00000001" complete_nodeset="0x00000001" gp_index="43" cache_size="32768" depth="1" cache_linesize="64" cache_associativity="8" cache_type="1">
              <object type="Core" os_index="4" cpuset="0x00020000" complete_cpuset="0x00020000" nodeset="0x00000001" complete_nodeset="0x00000001" gp_index="44">
                <object type="PU" os_index="17" cpuset="0x00020000" complete_cpuset="0x00020000" nodeset="0x00000001" complete_nodeset="0x00000001" gp_index="45"/>
              </object>
            </object>
            <object type="L1Cache" cpuset="0x00200000" complete_cpuset="0x00200000" nodeset="0x00000001" complete_nodeset="0x00000001" gp_index="46" cache_size="32768" depth="1" cache_linesize="64" cache_associativity="8" cache_type="1">
              <object type="Core" os_index="5" cpuset="0x00200000" complete_cpuset="0x00200000" nodeset="0x00000001" complete_nodeset="0x00000001" gp_index="47">
                <object type="PU" os_index="21" cpuset="0x00200000" complete_cpuset="0x00200000" nodeset="0x00000001" complete_nodeset="0x00000001" gp_index="48"/>
              </object>
            </object>
          </object>
        </object>
      </object>
      <object type="Package" os_index="2" cpuset="0x00444444" complete_cpuset="0x00444444" nodeset="0x00000001" complete_nodeset="0x00000001" gp_index="49">
        <object type="L3Cache" cpuset="0x00444444" complete_cpuset="0x00444444" nodeset="0x00000001" complete_nodeset="0x00000001" gp_index="50" cache_size="16777216" depth="3" cache_linesize="64" cache_associativity="16" cache_type="0">
          <object type="L2Cache" cpuset="0x00000044" complete_cpuset="0x00000044" nodeset="0x00000001" complete_nodeset="0x00000001" gp_index="51" cache_size="3145728" depth="2" cache_linesize="64" cache_associativity="12" cache_type="0">
            <object type="L1Cache" cpuset="0x00000004" complete_cpuset="0x00000004" nodeset="0x00000001" complete_nodeset="0x00000001" gp_index="52" cache_size="32768" depth="1" cache_linesize="64" cache_associativity="8" cache_type="1">
              <object type="Core" os_index="0" cpuset="0x00000004" complete_cpuset="0x00000004" nodeset="0x00000001" complete_nodeset="0x00000001" gp_index="53">
                <object type="PU" os_index="2" cpuset="0x00000004" complete_cpuset="0x00000004" nodeset="0x00000001" complete_nodeset="0x00000001" gp_index="54"/>
              </object>
            </object>
            <object type="L1Cache" cpuset="0x00000040" complete_cpuset="0x00000040" nodeset="0x00000001" complete_nodeset="0x00000001" gp_index="55" cache_size="32768" depth="1" cache_linesize="64" cache_associativity="8" cache_type="1">
              <object type="Core" os_index="1" cpuset="0x00000040" complete_cpuset="0x00000040" nodeset="0x00000001" complete_nodeset="0x00000001" gp_index="56">
                <object type="PU" os_index="6" cpuset="0x00000040" complete_cpuset="0x00000040" nodeset="0x00000001" complete_nodeset="0x00000001" gp_index="57"/>
              </object>
            </object>
          </object>
          <object type="L2Cache" cpuset="0x00004400" complete_cpuset="0x00004400" nodeset="0x00000001" complete_nodeset="0x00000001" gp_index="58" cache_size="3145728" depth="2" cache_linesize="64" cache_associativity="12" cache_type="0">
            <object type="L1Cache" cpuset="0x00000400" complete_cpuset="0x00000400" nodeset="0x00000001" complete_nodeset="0x00000001" gp_index="59" cache_size="32768" depth="1" cache_linesize="64" cache_associativity="8" cache_type="1">
              <object type="Core" os_index="2" cpuset="0x00000400" complete_cpuset="0x00000400" nodeset="0x00000001" complete_nodeset="0x00000001" gp_index="60">
                <object type="PU" os_index="10" cpuset="0x00000400" complete_cpuset="0x00000400" nodeset="0x00000001" complete_nodeset="0x00000001" gp_index="61"/>
              </object>
            </object>
            <object type="L1Cache" cpuset="0x00004000" complete_cpuset="0x00004000" nodeset="0x00000001" complete_nodeset="0x00000001" gp_index="62" cache_size="32768" depth="1" cache_linesize="64" cache_associativity="8" cache_type="1">
              <object type="Core" os_index="3" cpuset="0x00004000" complete_cpuset="0x00004000" nodeset="0x00000001" complete_nodeset="0x00000001" gp_index="63">
                <object type="PU" os_index="14" cpuset="0x00004000" complete_cpuset="0x00004000" nodeset="0x00000001" complete_nodeset="0x00000001" gp_index="64"/>
              </object>
            </object>
          </object>
          <object type="L2Cache" cpuset="0x00440000" complete_cpuset="0x00440000" nodeset="0x00000001" complete_nodeset="0x00000001" gp_index="65" cache_size="3145728" depth="2" cache_linesize="64" cache_associativity="12" cache_type="0">
            <object type="L1Cache" cpuset="0x00040000" complete_cpuset="0x00040000" nodeset="0x00000001" complete_nodeset="0x00000001" gp_index="66" cache_size="32768" depth="1" cache_linesize="64" cache_associativity="8" cache_type="1">
              <object type="Core" os_index="4" cpuset="0x00040000" complete_cpuset="0x00040000" nodeset="0x00000001" complete_nodeset="0x00000001" gp_index="67">
                <object type="PU" os_index="18" cpuset="0x00040000" complete_cpuset="0x00040000" nodeset="0x00000001" complete_nodeset="0x00000001" gp_index="68"/>
              </object>
            </object>
            <object type="L1Cache" cpuset="0x00400000" complete_cpuset="0x00400000" nodeset="0x00000001" complete_nodeset="0x00000001" gp_index="69" cache_size="32768" depth="1" cache_linesize="64" cache_associativity="8" cache_type="1">
              <object type="Core" os_index="5" cpuset="0x00400000" complete_cpuset="0x00400000" nodeset="0x00000001" complete_nodeset="0x00000001" gp_index="70">
                <object type="PU" os_index="22" cpuset="0x00400000" complete_cpuset="0x00400000" nodeset="0x00000001" complete_nodeset="0x00000001" gp_index="71"/>
              </object>
            </object>
          </object>
        </object>
      </object>
      <object type="Package" os_index="3" cpuset="0x00888888" complete_cpuset="0x00888888" nodeset="0x00000001" complete_nodeset="0x00000001" gp_index="72">
        <object type="L3Cache" cpuset="0x00888888" complete_cpuset="0x00888888" nodeset="0x00000001" complete_nodeset="0x00000001" gp_index="73" cache_size="16777216" depth="3" cache_linesize="64" cache_associativity="16" cache_type="0">
          <object type="L2Cache" cpuset="0x00000088" complete_cpuset="0x00000088" nodeset="0x00000001" complete_nodeset="0x00000001" gp_index="74" cache_size="3145728" depth="2" cache_linesize="64" cache_associativity="12" cache_type="0">
            <object type="L1Cache" cpuset="0x00000008" complete_cpuset="0x00000008" nodeset="0x00000001" complete_nodeset="0x00000001" gp_index="75" cache_size="32768" depth="1" cache_linesize="64" cache_associativity="8" cache_type="1">
              <object type="Core" os_index="0" cpuset="0x00000008" complete_cpuset="0x00000008" nodeset="0x00000001" complete_nodeset="0x00000001" gp_index="76">
                <object type="PU" os_index="3" cpuset="0x00000008" complete_cpuset="0x00000008" nodeset="0x00000001" complete_nodeset="0x00000001" gp_index="77"/>
              </object>
            </object>
            <object type="L1Cache" cpuset="0x00000080" complete_cpuset="0x00000080" nodeset="0x00000001" complete_nodeset="0x00000001" gp_index="78" cache_size="32768" depth="1" cache_linesize="64" cache_associativity="8" cache_type="1">
              <object type="Core" os_index="1" cpuset="0x00000080" complete_cpuset="0x00000080" nodeset="0x00000001" complete_nodeset="0x00000001" gp_index="79">
                <object type="PU" os_index="7" cpuset="0x00000080" complete_cpuset="0x00000080" nodeset="0x00000001" complete_nodeset="0x00000001" gp_index="80"/>
              </object>
            </object>
          </object>
          <object type="L2Cache" cpuset="0x00008800" complete_cpuset="0x00008800" nodeset="0x00000001" complete_nodeset="0x00000001" gp_index="81" cache_size="3145728" depth="2" cache_linesize="64" cache_associativity="12" cache_type="0">
            <object type="L1Cache" cpuset="0x00000800" complete_cpuset="0x00000800" nodeset="0x00000001" complete_nodeset="0x00000001" gp_index="82" cache_size="32768" depth="1" cache_linesize="64" cache_associativity="8" cache_type="1">
              <object type="Core" os_index="2" cpuset="0x00000800" complete_cpuset="0x00000800" nodeset="0x00000001" complete_nodeset="0x00000001" gp_index="83">
                <object type="PU" os_index="11" cpuset="0x00000800" complete_cpuset="0x00000800" nodeset="0x00000001" complete_nodeset="0x00000001" gp_index="84"/>
              </object>
            </object>
            <object type="L1Cache" cpuset="0x00008000" complete_cpuset="0x00008000" nodeset="0x00000001" complete_nodeset="0x00000001" gp_index="85" cache_size="32768" depth="1" cache_linesize="64" cache_associativity="8" cache_type="1">
              <object type="Core" os_index="3" cpuset="0x00008000" complete_cpuset="0x00008000" nodeset="0x00000001" complete_nodeset="0x00000001" gp_index="86">
                <object type="PU" os_index="15" cpuset="0x00008000" complete_cpuset="0x00008000" nodeset="0x00000001" complete_nodeset="0x00000001" gp_index="87"/>
              </object>
            </object>
          </object>
          <object type="L2Cache" cpuset="0x00880000" complete_cpuset="0x00880000" nodeset="0x00000001" complete_nodeset="0x00000001" gp_index="88" cache_size="3145728" depth="2" cache_linesize="64" cache_associativity="12" cache_type="0">
            <object type="L1Cache" cpuset="0x00080000" complete_cpuset="0x00080000" nodeset="0x00000001" complete_nodeset="0x00000001" gp_index="89" cache_size="32768" depth="1" cache_linesize="64" cache_associativity="8" cache_type="1">
              <object type="Core" os_index="4" cpuset="0x00080000" complete_cpuset="0x00080000" nodeset="0x00000001" complete_nodeset="0x00000001" gp_index="90">
                <object type="PU" os_index="19" cpuset="0x00080000" complete_cpuset="0x00080000" nodeset="0x00000001" complete_nodeset="0x00000001" gp_index="91"/>
              </object>
            </object>
            <object type="L1Cache" cpuset="0x00800000" complete_cpuset="0x00800000" nodeset="0x00000001" complete_nodeset="0x00000001" gp_index="92" cache_size="32768" depth="1" cache_linesize="64" cache_associativity="8" cache_type="1">
              <object type="Core" os_index="5" cpuset="0x00800000" complete_cpuset="0x00800000" nodeset="0x00000001" complete_nodeset="0x00000001" gp_index="93">
                <object type="PU" os_index="23" cpuset="0x00800000" complete_cpuset="0x00800000" nodeset="0x00000001" complete_nodeset="0x00000001" gp_index="94"/>
              </object>
            </object>
          </object>
        </object>
      </object>
      <object type="Bridge" gp_index="95" bridge_type="0-1" depth="0" bridge_pci="0000:[00-02]">
        <object type="Bridge" gp_index="96" bridge_type="1-1" depth="1" bridge_pci="0000:[02-02]" pci_busid="0000:00:1c.0" pci_type="0604 [8086:27d0] [0000:0000] 01" pci_link_speed="0.000000">
          <info name="PCIVendor" value="Intel Corporation"/>
          <info name="PCIDevice" value="N10/ICH 7 Family PCI Express Port 1"/>
          <object type="PCIDev" gp_index="97" pci_busid="0000:02:00.0" pci_type="0200 [14e4:1639] [0014:007c] 20" pci_link_speed="0.000000">
            <info name="PCIVendor" value="Broadcom Corporation"/>
            <info name="PCIDevice" value="NetXtreme II BCM5709 Gigabit Ethernet"/>
            <object type="OSDev" gp_index="98" name="eth0" osdev_type="2">
              <info name="Address" value="00:21:5e:c4:8e:04"/>
            </object>
          </object>
          <object type="PCIDev" gp_index="99" pci_busid="0000:02:00.1" pci_type="0200 [14e4:1639] [0014:007c] 20" pci_link_speed="0.000000">
            <info name="PCIVendor" value="Broadcom Corporation"/>
            <info name="PCIDevice" value="NetXtreme II BCM5709 Gigabit Ethernet"/>
            <object type="OSDev" gp_index="100" name="eth1" osdev_type="2">
              <info name="Address" value="00:21:5e:c4:8e:06"/>
            </object>
          </object>
        </object>
        <object type="Bridge" gp_index="101" bridge_type="1-1" depth="1" bridge_pci="0000:[01-01]" pci_busid="0000:00:1e.0" pci_type="0604 [8086:244e] [0000:0000] e1" pci_link_speed="0.000000">
          <info name="PCIVendor" value="Intel Corporation"/>
          <info name="PCIDevice" value="82801 PCI Bridge"/>
          <object type="PCIDev" gp_index="102" pci_busid="0000:01:00.0" pci_type="0300 [1002:515e] [0014:0019] 02" pci_link_speed="0.000000">
            <info name="PCIVendor" value="ATI Technologies Inc"/>
            <info name="PCIDevice" value="ES1000"/>
            <object type="OSDev" gp_index="103" name="card0" osdev_type="1"/>
          </object>
        </object>
        <object type="PCIDev" gp_index="104" pci_busid="0000:00:1f.2" pci_type="0101 [8086:27c0] [0014:0081] 01" pci_link_speed="0.000000">
          <info name="PCIVendor" value="Intel Corporation"/>
          <info name="PCIDevice" value="N10/ICH7 Family SATA IDE Controller"/>
          <object type="OSDev" gp_index="105" name="sr0" osdev_type="0"/>
        </object>
      </object>
      <object type="Bridge" gp_index="106" bridge_type="0-1" depth="0" bridge_pci="0000:[03-04]">
        <object type="Bridge" gp_index="107" bridge_type="1-1" depth="1" bridge_pci="0000:[04-04]" pci_busid="0000:03:00.0" pci_type="0604 [1014:0308] [0000:0000] 01" pci_link_speed="0.000000">
          <info name="PCIVendor" value="IBM"/>
          <info name="PCIDevice" value="CalIOC2 PCI-E Root Port"/>
          <object type="PCIDev" gp_index="108" pci_busid="0000:04:00.0" pci_type="0100 [1000:0062] [0014:0066] 04" pci_link_speed="0.000000">
            <info name="PCIVendor" value="LSI Logic / Symbios Logic"/>
            <info name="PCIDevice" value="SAS1078 PCI-Express Fusion-MPT SAS"/>
            <object type="OSDev" gp_index="109" name="sda" osdev_type="0"/>
          </object>
        </object>
      </object>
    </object>
    <object type="Group" cpuset="0x0000ffff,0xff000000" complete_cpuset="0x0000ffff,0xff000000" nodeset="0x00000002" complete_nodeset="0x00000002" gp_index="419" kind="1001" subkind="0">
      <object type="NUMANode" os_index="1" cpuset="0x0000ffff,0xff000000" complete_cpuset="0x0000ffff,0xff000000" nodeset="0x00000002" complete_nodeset="0x00000002" gp_index="110" local_memory="51271172096">
        <page_type size="4096" count="12517376"/>
        <page_type size="2097152" count="0"/>
      </object>
      <object type="Package" os_index="4" cpuset="0x00001111,0x11000000" complete_cpuset="0x00001111,0x11000000" nodeset="0x00000002" complete_nodeset="0x00000002" gp_index="111">
        <object type="L3Cache" cpuset="0x00001111,0x11000000" complete_cpuset="0x00001111,0x11000000" nodeset="0x00000002" complete_nodeset="0x00000002" gp_index="112" cache_size="16777216" depth="3" cache_linesize="64" cache_associativity="16" cache_type="0">
          <object type="L2Cache" cpuset="0x11000000" complete_cpuset="0x11000000" nodeset="0x00000002" complete_nodeset="0x00000002" gp_index="113" cache_size="3145728" depth="2" cache_linesize="64" cache_associativity="12" cache_type="0">
            <object type="L1Cache" cpuset="0x01000000" complete_cpuset="0x01000000" nodeset="0x00000002" complete_nodeset="0x00000002" gp_index="114" cache_size="32768" depth="1" cache_linesize="64" cache_associativity="8" cache_type="1">
              <object type="Core" os_index="0" cpuset="0x01000000" complete_cpuset="0x01000000" nodeset="0x00000002" complete_nodeset="0x00000002" gp_index="115">
                <object type="PU" os_index="24" cpuset="0x01000000" complete_cpuset="0x01000000" nodeset="0x00000002" complete_nodeset="0x00000002" gp_index="116"/>
              </object>
            </object>
            <object type="L1Cache" cpuset="0x10000000" complete_cpuset="0x10000000" nodeset="0x00000002" complete_nodeset="0x00000002" gp_index="117" cache_size="32768" depth="1" cache_linesize="64" cache_associativity="8" cache_type="1">
              <object type="Core" os_index="1" cpuset="0x10000000" complete_cpuset="0x10000000" nodeset="0x00000002" complete_nodeset="0x00000002" gp_index="118">
                <object type="PU" os_index="28" cpuset="0x10000000" complete_cpuset="0x10000000" nodeset="0x00000002" complete_nodeset="0x00000002" gp_index="119"/>
              </object>
            </object>
          </object>
          <object type="L2Cache" cpuset="0x00000011,0x0" complete_cpuset="0x00000011,0x0" nodeset="0x00000002" complete_nodeset="0x00000002" gp_index="120" cache_size="3145728" depth="2" cache_linesize="64" cache_associativity="12" cache_type="0">
            <object type="L1Cache" cpuset="0x00000001,0x0" complete_cpuset="0x00000001,0x0" nodeset="0x00000002" complete_nodeset="0x00000002" gp_index="121" cache_size="32768" depth="1" cache_linesize="64" cache_associativity="8" cache_type="1">
              <object type="Core" os_index="2" cpuset="0x00000001,0x0" complete_cpuset="0x00000001,0x0" nodeset="0x00000002" complete_nodeset="0x00000002" gp_index="122">
                <object type="PU" os_index="32" cpuset="0x00000001,0x0" complete_cpuset="0x00000001,0x0" nodeset="0x00000002" complete_nodeset="0x00000002" gp_index="123"/>
              </object>
            </object>
            <object type="L1Cache" cpuset="0x00000010,0x0" complete_cpuset="0x00000010,0x0" nodeset="0x00000002" complete_nodeset="0x00000002" gp_index="124" cache_size="32768" depth="1" cache_linesize="64" cache_associativity="8" cache_type="1">
              <object type="Core" os_index="3" cpuset="0x00000010,0x0" complete_cpuset="0x00000010,0x0" nodeset="0x00000002" complete_nodeset="0x00000002" gp_index="125">
                <object type="PU" os_index="36" cpuset="0x00000010,0x0" complete_cpuset="0x00000010,0x0" nodeset="0x00000002" complete_nodeset="0x00000002" gp_index="126"/>
              </object>
            </object>
          </object>
          <object type="L2Cache" cpuset="0x00001100,0x0" complete_cpuset="0x00001100,0x0" nodeset="0x00000002" complete_nodeset="0x00000002" gp_index="127" cache_size="3145728" depth="2" cache_linesize="64" cache_associativity="12" cache_type="0">
            <object type="L1Cache" cpuset="0x00000100,0x0" complete_cpuset="0x00000100,0x0" nodeset="0x00000002" complete_nodeset="0x00000002" gp_index="128" cache_size="32768" depth="1" cache_linesize="64" cache_associativity="8" cache_type="1">
              <object type="Core" os_index="4" cpuset="0x00000100,0x0" complete_cpuset="0x00000100,0x0" nodeset="0x00000002" complete_nodeset="0x00000002" gp_index="129">
                <object type="PU" os_index="40" cpuset="0x00000100,0x0" complete_cpuset="0x00000100,0x0" nodeset="0x00000002" complete_nodeset="0x00000002" gp_index="130"/>
              </object>
            </object>
            <object type="L1Cache" cpuset="0x00001000,0x0" complete_cpuset="0x00001000,0x0" nodeset="0x00000002" complete_nodeset="0x00000002" gp_index="131" cache_size="32768" depth="1" cache_linesize="64" cache_associativity="8" cache_type="1">
              <object type="Core" os_index="5" cpuset="0x00001000,0x0" complete_cpuset="0x00001000,0x0" nodeset="0x00000002" complete_nodeset="0x00000002" gp_index="132">
                <object type="PU" os_index="44" cpuset="0x00001000,0x0" complete_cpuset="0x00001000,0x0" nodeset="0x00000002" complete_nodeset="0x00000002" gp_index="133"/>
              </object>
            </object>
          </object>
        </object>
      </object>
      <object type="Package" os_index="5" cpuset="0x00002222,0x22000000" complete_cpuset="0x00002222,0x22000000" nodeset="0x00000002" complete_nodeset="0x00000002" gp_index="134">
        <object type="L3Cache" cpuset="0x00002222,0x22000000" complete_cpuset="0x00002222,0x22000000" nodeset="0x00000002" complete_nodeset="0x00000002" gp_index="135" cache_size="16777216" depth="3" cache_linesize="64" cache_associativity="16" cache_type="0">
          <object type="L2Cache" cpuset="0x22000000" complete_cpuset="0x22000000" nodeset="0x00000002" complete_nodeset="0x00000002" gp_index="136" cache_size="3145728" depth="2" cache_linesize="64" cache_associativity="12" cache_type="0">
            <object type="L1Cache" cpuset="0x02000000" complete_cpuset="0x02000000" nodeset="0x00000002" complete_nodeset="0x00000002" gp_index="137" cache_size="32768" depth="1" cache_linesize="64" cache_associativity="8" cache_type="1">
              <object type="Core" os_index="0" cpuset="0x02000000" complete_cpuset="0x02000000" nodeset="0x00000002" complete_nodeset="0x00000002" gp_index="138">
                <object type="PU" os_index="25" cpuset="0x02000000" complete_cpuset="0x02000000" nodeset="0x00000002" complete_nodeset="0x00000002" gp_index="139"/>
              </object>
            </object>
            <object type="L1Cache" cpuset="0x20000000" complete_cpuset="0x20000000" nodeset="0x00000002" complete_nodeset="0x00000002" gp_index="140" cache_size="32768" depth="1" cache_linesize="64" cache_associativity="8" cache_type="1">
              <object type="Core" os_index="1" cpuset="0x20000000" complete_cpuset="0x20000000" nodeset="0x00000002" complete_nodeset="0x00000002" gp_index="141">
                <object type="PU" os_index="29" cpuset="0x20000000" complete_cpuset="0x20000000" nodeset="0x00000002" complete_nodeset="0x00000002" gp_index="142"/>
              </object>
            </object>
          </object>
          <object type="L2Cache" cpuset="0x00000022,0x0" complete_cpuset="0x00000022,0x0" nodeset="0x00000002" complete_nodeset="0x00000002" gp_index="143" cache_size="3145728" depth="2" cache_linesize="64" cache_associativity="12" cache_type="0">
            <object type="L1Cache" cpuset="0x00000002,0x0" complete_cpuset="0x00000002,0x0" nodeset="0x00000002" complete_nodeset="0x00000002" gp_index="144" cache_size="32768" depth="1" cache_linesize="64" cache_associativity="8" cache_type="1">
              <object type="Core" os_index="2" cpuset="0x00000002,0x0" complete_cpuset="0x00000002,0x0" nodeset="0x00000002" complete_nodeset="0x00000002" gp_index="145">
                <object type="PU" os_index="33" cpuset="0x00000002,0x0" complete_cpuset="0x00000002,0x0" nodeset="0x00000002" complete_nodeset="0x00000002" gp_index="146"/>
              </object>
            </object>
            <object type="L1Cache" cpuset="0x00000020,0x0" complete_cpuset="0x00000020,0x0" nodeset="0x00000002" complete_nodeset="0x00000002" gp_index="147" cache_size="32768" depth="1" cache_linesize="64" cache_associativity="8" cache_type="1">
              <object type="Core" os_index="3" cpuset="0x00000020,0x0" complete_cpuset="0x00000020,0x0" nodeset="0x00000002" complete_nodeset="0x00000002" gp_index="148">
                <object type="PU" os_index="37" cpuset="0x00000020,0x0" complete_cpuset="0x00000020,0x0" nodeset="0x00000002" complete_nodeset="0x00000002" gp_index="149"/>
              </object>
            </object>
          </object>
          <object type="L2Cache" cpuset="0x00002200,0x0" complete_cpuset="0x00002200,0x0" nodeset="0x00000002" complete_nodeset="0x00000002" gp_index="150" cache_size="3145728" depth="2" cache_linesize="64" cache_associativity="12" cache_type="0">
            <object type="L1Cache" cpuset="0x00000200,0x0" complete_cpuset="0x00000200,0x0" nodeset="0x00000002" complete_nodeset="0x00000002" gp_index="151" cache_size="32768" depth="1" cache_linesize="64" cache_associativity="8" cache_type="1">
              <object type="Core" os_index="4" cpuset="0x00000200,0x0" complete_cpuset="0x00000200,0x0" nodeset="0x00000002" complete_nodeset="0x00000002" gp_index="152">
                <object type="PU" os_index="41" cpuset="0x00000200,0x0" complete_cpuset="0x00000200,0x0" nodeset="0x00000002" complete_nodeset="0x00000002" gp_index="153"/>
              </object>
            </object>
            <object type="L1Cache" cpuset="0x00002000,0x0" complete_cpuset="0x00002000,0x0" nodeset="0x00000002" complete_nodeset="0x00000002" gp_index="154" cache_size="32768" depth="1" cache_linesize="64" cache_associativity="8" cache_type="1">
              <object type="Core" os_index="5" cpuset="0x00002000,0x0" complete_cpuset="0x00002000,0x0" nodeset="0x00000002" complete_nodeset="0x00000002" gp_index="155">
                <object type="PU" os_index="45" cpuset="0x00002000,0x0" complete_cpuset="0x00002000,0x0" nodeset="0x00000002" complete_nodeset="0x00000002" gp_index="156"/>
              </object>
            </object>
          </object>
        </object>
      </object>
      <object type="Package" os_index="6" cpuset="0x00004444,0x44000000" complete_cpuset="0x00004444,0x44000000" nodeset="0x00000002" complete_nodeset="0x00000002" gp_index="157">
        <object type="L3Cache" cpuset="0x00004444,0x44000000" complete_cpuset="0x00004444,0x44000000" nodeset="0x00000002" complete_nodeset="0x00000002" gp_index="158" cache_size="16777216" depth="3" cache_linesize="64" cache_associativity="16" cache_type="0">
          <object type="L2Cache" cpuset="0x44000000" complete_cpuset="0x44000000" nodeset="0x00000002" complete_nodeset="0x00000002" gp_index="159" cache_size="3145728" depth="2" cache_linesize="64" cache_associativity="12" cache_type="0">
            <object type="L1Cache" cpuset="0x04000000" complete_cpuset="0x04000000" nodeset="0x00000002" complete_nodeset="0x00000002" gp_index="160" cache_size="32768" depth="1" cache_linesize="64" cache_associativity="8" cache_type="1">
              <object type="Core" os_index="0" cpuset="0x04000000" complete_cpuset="0x04000000" nodeset="0x00000002" complete_nodeset="0x00000002" gp_index="161">
                <object type="PU" os_index="26" cpuset="0x04000000" complete_cpuset="0x04000000" nodeset="0x00000002" complete_nodeset="0x00000002" gp_index="162"/>
              </object>
            </object>
            <object type="L1Cache" cpuset="0x40000000" complete_cpuset="0x40000000" nodeset="0x00000002" complete_nodeset="0x00000002" gp_index="163" cache_size="32768" depth="1" cache_linesize="64" cache_associativity="8" cache_type="1">
              <object type="Core" os_index="1" cpuset="0x40000000" complete_cpuset="0x40000000" nodeset="0x00000002" complete_nodeset="0x00000002" gp_index="164">
                <object type="PU" os_index="30" cpuset="0x40000000" complete_cpuset="0x40000000" nodeset="0x00000002" complete_nodeset="0x00000002" gp_index="165"/>
              </object>
            </object>
          </object>
          <object type="L2Cache" cpuset="0x00000044,0x0" complete_cpuset="0x00000044,0x0" nodeset="0x00000002" complete_nodeset="0x00000002" gp_index="166" cache_size="3145728" depth="2" cache_linesize="64" cache_associativity="12" cache_type="0">
            <object type="L1Cache" cpuset="0x00000004,0x0" complete_cpuset="0x00000004,0x0" nodeset="0x00000002" complete_nodeset="0x00000002" gp_index="167" cache_size="32768" depth="1" cache_linesize="64" cache_associativity="8" cache_type="1">
              <object type="Core" os_index="2" cpuset="0x00000004,0x0" complete_cpuset="0x00000004,0x0" nodeset="0x00000002" complete_nodeset="0x00000002" gp_index="168">
                <object type="PU" os_index="34" cpuset="0x00000004,0x0" complete_cpuset="0x00000004,0x0" nodeset="0x00000002" complete_nodeset="0x00000002" gp_index="169"/>
              </object>
            </object>
            <object type="L1Cache" cpuset="0x00000040,0x0" complete_cpuset="0x00000040,0x0" nodeset="0x00000002" complete_nodeset="0x00000002" gp_index="170" cache_size="32768" depth="1" cache_linesize="64" cache_associativity="8" cache_type="1">
              <object type="Core" os_index="3" cpuset="0x00000040,0x0" complete_cpuset="0x00000040,0x0" nodeset="0x00000002" complete_nodeset="0x00000002" gp_index="171">
                <object type="PU" os_index="38" cpuset="0x00000040,0x0" complete_cpuset="0x00000040,0x0" nodeset="0x00000002" complete_nodeset="0x00000002" gp_index="172"/>
              </object>
            </object>
          </object>
          <object type="L2Cache" cpuset="0x00004400,0x0" complete_cpuset="0x00004400,0x0" nodeset="0x00000002" complete_nodeset="0x00000002" gp_index="173" cache_size="3145728" depth="2" cache_linesize="64" cache_associativity="12" cache_type="0">
            <object type="L1Cache" cpuset="0x00000400,0x0" complete_cpuset="0x00000400,0x0" nodeset="0x00000002" complete_nodeset="0x00000002" gp_index="174" cache_size="32768" depth="1" cache_linesize="64" cache_associativity="8" cache_type="1">
              <object type="Core" os_index="4" cpuset="0x00000400,0x0" complete_cpuset="0x00000400,0x0" nodeset="0x00000002" complete_nodeset="0x00000002" gp_index="175">
                <object type="PU" os_index="42" cpuset="0x00000400,0x0" complete_cpuset="0x00000400,0x0" nodeset="0x00000002" complete_nodeset="0x00000002" gp_index="176"/>
              </object>
            </object>
            <object type="L1Cache" cpuset="0x00004000,0x0" complete_cpuset="0x00004000,0x0" nodeset="0x00000002" complete_nodeset="0x00000002" gp_index="177" cache_size="32768" depth="1" cache_linesize="64" cache_associativity="8" cache_type="1">
              <object type="Core" os_index="5" cpuset="0x00004000,0x0" complete_cpuset="0x00004000,0x0" nodeset="0x00000002" complete_nodeset="0x00000002" gp_index="178">
                <object type="PU" os_index="46" cpuset="0x00004000,0x0" complete_cpuset="0x00004000,0x0" nodeset="0x00000002" complete_nodeset="0x00000002" gp_index="179"/>
              </object>
            </object>
          </object>
        </object>
      </object>
      <object type="Package" os_index="7" cpuset="0x00008888,0x88000000" complete_cpuset="0x00008888,0x88000000" nodeset="0x00000002" complete_nodeset="0x00000002" gp_index="180">
        <object type="L3Cache" cpuset="0x00008888,0x88000000" complete_cpuset="0x00008888,0x88000000" nodeset="0x00000002" complete_nodeset="0x00000002" gp_index="181" cache_size="16777216" depth="3" cache_linesize="64" cache_associativity="16" cache_type="0">
          <object type="L2Cache" cpuset="0x88000000" complete_cpuset="0x88000000" nodeset="0x00000002" complete_nodeset="0x00000002" gp_index="182" cache_size="3145728" depth="2" cache_linesize="64" cache_associativity="12" cache_type="0">
            <object type="L1Cache" cpuset="0x08000000" complete_cpuset="0x08000000" nodeset="0x00000002" complete_nodeset="0x00000002" gp_index="183" cache_size="32768" depth="1" cache_linesize="64" cache_associativity="8" cache_type="1">
              <object type="Core" os_index="0" cpuset="0x08000000" complete_cpuset="0x08000000" nodeset="0x00000002" complete_nodeset="0x00000002" gp_index="184">
                <object type="PU" os_index="27" cpuset="0x08000000" complete_cpuset="0x08000000" nodeset="0x00000002" complete_nodeset="0x00000002" gp_index="185"/>
              </object>
            </object>
            <object type="L1Cache" cpuset="0x80000000" complete_cpuset="0x80000000" nodeset="0x00000002" complete_nodeset="0x00000002" gp_index="186" cache_size="32768" depth="1" cache_linesize="64" cache_associativity="8" cache_type="1">
              <object type="Core" os_index="1" cpuset="0x80000000" complete_cpuset="0x80000000" nodeset="0x00000002" complete_nodeset="0x00000002" gp_index="187">
                <object type="PU" os_index="31" cpuset="0x80000000" complete_cpuset="0x80000000" nodeset="0x00000002" complete_nodeset="0x00000002" gp_index="188"/>
              </object>
            </object>
          </object>
          <object type="L2Cache" cpuset="0x00000088,0x0" complete_cpuset="0x00000088,0x0" nodeset="0x00000002" complete_nodeset="0x00000002" gp_index="189" cache_size="3145728" depth="2" cache_linesize="64" cache_associativity="12" cache_type="0">
            <object type="L1Cache" cpuset="0x00000008,0x0" complete_cpuset="0x00000008,0x0" nodeset="0x00000002" complete_nodeset="0x00000002" gp_index="190" cache_size="32768" depth="1" cache_linesize="64" cache_associativity="8" cache_type="1">
              <object type="Core" os_index="2" cpuset="0x00000008,0x0" complete_cpuset="0x00000008,0x0" nodeset="0x00000002" complete_nodeset="0x00000002" gp_index="191">
                <object type="PU" os_index="35" cpuset="0x00000008,0x0" complete_cpuset="0x00000008,0x0" nodeset="0x00000002" complete_nodeset="0x00000002" gp_index="192"/>
              </object>
            </object>
            <object type="L1Cache" cpuset="0x00000080,0x0" complete_cpuset="0x00000080,0x0" nodeset="0x00000002" complete_nodeset="0x00000002" gp_index="193" cache_size="32768" depth="1" cache_linesize="64" cache_associativity="8" cache_type="1">
              <object type="Core" os_index="3" cpuset="0x00000080,0x0" complete_cpuset="0x00000080,0x0" nodeset="0x00000002" complete_nodeset="0x00000002" gp_index="194">
                <object type="PU" os_index="39" cpuset="0x00000080,0x0" complete_cpuset="0x00000080,0x0" nodeset="0x00000002" complete_nodeset="0x00000002" gp_index="195"/>
              </object>
            </object>
          </object>
          <object type="L2Cache" cpuset="0x00008800,0x0" complete_cpuset="0x00008800,0x0" nodeset="0x00000002" complete_nodeset="0x00000002" gp_index="196" cache_size="3145728" depth="2" cache_linesize="64" cache_associativity="12" cache_type="0">
            <object type="L1Cache" cpuset="0x00000800,0x0" complete_cpuset="0x00000800,0x0" nodeset="0x00000002" complete_nodeset="0x00000002" gp_index="197" cache_size="32768" depth="1" cache_linesize="64" cache_associativity="8" cache_type="1">
              <object type="Core" os_index="4" cpuset="0x00000800,0x0" complete_cpuset="0x00000800,0x0" nodeset="0x00000002" complete_nodeset="0x00000002" gp_index="198">
                <object type="PU" os_index="43" cpuset="0x00000800,0x0" complete_cpuset="0x00000800,0x0" nodeset="0x00000002" complete_nodeset="0x00000002" gp_index="199"/>
              </object>
            </object>
            <object type="L1Cache" cpuset="0x00008000,0x0" complete_cpuset="0x00008000,0x0" nodeset="0x00000002" complete_nodeset="0x00000002" gp_index="200" cache_size="32768" depth="1" cache_linesize="64" cache_associativity="8" cache_type="1">
              <object type="Core" os_index="5" cpuset="0x00008000,0x0" complete_cpuset="0x00008000,0x0" nodeset="0x00000002" complete_nodeset="0x00000002" gp_index="201">
                <object type="PU" os_index="47" cpuset="0x00008000,0x0" complete_cpuset="0x00008000,0x0" nodeset="0x00000002" complete_nodeset="0x00000002" gp_index="202"/>
              </object>
            </object>
          </object>
        </object>
      </object>
      <object type="Bridge" gp_index="203" bridge_type="0-1" depth="0" bridge_pci="0000:[30-34]">
        <object type="Bridge" gp_index="204" bridge_type="1-1" depth="1" bridge_pci="0000:[32-32]" pci_busid="0000:30:1c.0" pci_type="0604 [8086:27d0] [0000:0000] 01" pci_link_speed="0.000000">
          <info name="PCIVendor" value="Intel Corporation"/>
          <info name="PCIDevice" value="N10/ICH 7 Family PCI Express Port 1"/>
          <object type="PCIDev" gp_index="205" pci_busid="0000:32:00.0" pci_type="0200 [14e4:1639] [0014:007c] 20" pci_link_speed="0.000000">
            <info name="PCIVendor" value="Broadcom Corporation"/>
            <info name="PCIDevice" value="NetXtreme II BCM5709 Gigabit Ethernet"/>
            <object type="OSDev" gp_index="206" name="eth2" osdev_type="2">
              <info name="Address" value="00:21:5e:c4:88:dc"/>
            </object>
          </object>
          <object type="PCIDev" gp_index="207" pci_busid="0000:32:00.1" pci_type="0200 [14e4:1639] [0014:007c] 20" pci_link_speed="0.000000">
            <info name="PCIVendor" value="Broadcom Corporation"/>
            <info name="PCIDevice" value="NetXtreme II BCM5709 Gigabit Ethernet"/>
            <object type="OSDev" gp_index="208" name="eth3" osdev_type="2">
              <info name="Address" value="00:21:5e:c4:88:de"/>
            </object>
          </object>
        </object>
        <object type="Bridge" gp_index="209" bridge_type="1-1" depth="1" bridge_pci="0000:[33-34]" pci_busid="0000:30:1e.0" pci_type="0604 [8086:244e] [0000:0000] e1" pci_link_speed="0.000000">
          <info name="PCIVendor" value="Intel Corporation"/>
          <info name="PCIDevice" value="82801 PCI Bridge"/>
          <object type="Bridge" gp_index="210" bridge_type="1-1" depth="2" bridge_pci="0000:[34-34]" pci_busid="0000:33:00.0" pci_type="0604 [1014:0308] [0000:0000] 01" pci_link_speed="0.000000">
            <info name="PCIVendor" value="IBM"/>
            <info name="PCIDevice" value="CalIOC2 PCI-E Root Port"/>
            <object type="PCIDev" gp_index="211" pci_busid="0000:34:00.0" pci_type="0100 [1000:0062] [0014:0066] 04" pci_link_speed="0.000000">
              <info name="PCIVendor" value="LSI Logic / Symbios Logic"/>
              <info name="PCIDevice" value="SAS1078 PCI-Express Fusion-MPT SAS"/>
            </object>
          </object>
        </object>
      </object>
    </object>
    <object type="Group" cpuset="0x000000ff,0xffff0000,0x0" complete_cpuset="0x000000ff,0xffff0000,0x0" nodeset="0x00000004" complete_nodeset="0x00000004" gp_index="420" kind="1001" subkind="0">
      <object type="NUMANode" os_index="2" cpuset="0x000000ff,0xffff0000,0x0" complete_cpuset="0x000000ff,0xffff0000,0x0" nodeset="0x00000004" complete_nodeset="0x00000004" gp_index="212" local_memory="51271172096">
        <page_type size="4096" count="12517376"/>
        <page_type size="2097152" count="0"/>
      </object>
      <object type="Package" os_index="8" cpuset="0x00000011,0x11110000,0x0" complete_cpuset="0x00000011,0x11110000,0x0" nodeset="0x00000004" complete_nodeset="0x00000004" gp_index="213">
        <object type="L3Cache" cpuset="0x00000011,0x11110000,0x0" complete_cpuset="0x00000011,0x11110000,0x0" nodeset="0x00000004" complete_nodeset="0x00000004" gp_index="214" cache_size="16777216" depth="3" cache_linesize="64" cache_associativity="16" cache_type="0">
          <object type="L2Cache" cpuset="0x00110000,0x0" complete_cpuset="0x00110000,0x0" nodeset="0x00000004" complete_nodeset="0x00000004" gp_index="215" cache_size="3145728" depth="2" cache_linesize="64" cache_associativity="12" cache_type="0">
            <object type="L1Cache" cpuset="0x00010000,0x0" complete_cpuset="0x00010000,0x0" nodeset="0x00000004" complete_nodeset="0x00000004" gp_index="216" cache_size="32768" depth="1" cache_linesize="64" cache_associativity="8" cache_type="1">
              <object type="Core" os_index="0" cpuset="0x00010000,0x0" complete_cpuset="0x00010000,0x0" nodeset="0x00000004" complete_nodeset="0x00000004" gp_index="217">
                <object type="PU" os_index="48" cpuset="0x00010000,0x0" complete_cpuset="0x00010000,0x0" nodeset="0x00000004" complete_nodeset="0x00000004" gp_index="218"/>
              </object>
            </object>
            <object type="L1Cache" cpuset="0x00100000,0x0" complete_cpuset="0x00100000,0x0" nodeset="0x00000004" complete_nodeset="0x00000004" gp_index="219" cache_size="32768" depth="1" cache_linesize="64" cache_associativity="8" cache_type="1">
              <object type="Core" os_index="1" cpuset="0x00100000,0x0" complete_cpuset="0x00100000,0x0" nodeset="0x00000004" complete_nodeset="0x00000004" gp_index="220">
                <object type="PU" os_index="52" cpuset="0x00100000,0x0" complete_cpuset="0x00100000,0x0" nodeset="0x00000004" complete_nodeset="0x00000004" gp_index="221"/>
              </object>
            </object>
          </object>
          <object type="L2Cache" cpuset="0x11000000,0x0" complete_cpuset="0x11000000,0x0" nodeset="0x00000004" complete_nodeset="0x00000004" gp_index="222" cache_size="3145728" depth="2" cache_linesize="64" cache_associativity="12" cache_type="0">
            <object type="L1Cache" cpuset="0x01000000,0x0" complete_cpuset="0x01000000,0x0" nodeset="0x00000004" complete_nodeset="0x00000004" gp_index="223" cache_size="32768" depth="1" cache_linesize="64" cache_associativity="8" cache_type="1">
              <object type="Core" os_index="2" cpuset="0x01000000,0x0" complete_cpuset="0x01000000,0x0" nodeset="0x00000004" complete_nodeset="0x00000004" gp_index="224">
                <object type="PU" os_index="56" cpuset="0x01000000,0x0" complete_cpuset="0x01000000,0x0" nodeset="0x00000004" complete_nodeset="0x00000004" gp_index="225"/>
              </object>
            </object>
            <object type="L1Cache" cpuset="0x10000000,0x0" complete_cpuset="0x10000000,0x0" nodeset="0x00000004" complete_nodeset="0x00000004" gp_index="226" cache_size="32768" depth="1" cache_linesize="64" cache_associativity="8" cache_type="1">
              <object type="Core" os_index="3" cpuset="0x10000000,0x0" complete_cpuset="0x10000000,0x0" nodeset="0x00000004" complete_nodeset="0x00000004" gp_index="227">
                <object type="PU" os_index="60" cpuset="0x10000000,0x0" complete_cpuset="0x10000000,0x0" nodeset="0x00000004" complete_nodeset="0x00000004" gp_index="228"/>
              </object>
            </object>
          </object>
          <object type="L2Cache" cpuset="0x00000011,,0x0" complete_cpuset="0x00000011,,0x0" nodeset="0x00000004" complete_nodeset="0x00000004" gp_index="229" cache_size="3145728" depth="2" cache_linesize="64" cache_associativity="12" cache_type="0">
            <object type="L1Cache" cpuset="0x00000001,,0x0" complete_cpuset="0x00000001,,0x0" nodeset="0x00000004" complete_nodeset="0x00000004" gp_index="230" cache_size="32768" depth="1" cache_linesize="64" cache_associativity="8" cache_type="1">
              <object type="Core" os_index="4" cpuset="0x00000001,,0x0" complete_cpuset="0x00000001,,0x0" nodeset="0x00000004" complete_nodeset="0x00000004" gp_index="231">
                <object type="PU" os_index="64" cpuset="0x00000001,,0x0" complete_cpuset="0x00000001,,0x0" nodeset="0x00000004" complete_nodeset="0x00000004" gp_index="232"/>
              </object>
            </object>
            <object type="L1Cache" cpuset="0x00000010,,0x0" complete_cpuset="0x00000010,,0x0" nodeset="0x00000004" complete_nodeset="0x00000004" gp_index="233" cache_size="32768" depth="1" cache_linesize="64" cache_associativity="8" cache_type="1">
              <object type="Core" os_index="5" cpuset="0x00000010,,0x0" complete_cpuset="0x00000010,,0x0" nodeset="0x00000004" complete_nodeset="0x00000004" gp_index="234">
                <object type="PU" os_index="68" cpuset="0x00000010,,0x0" complete_cpuset="0x00000010,,0x0" nodeset="0x00000004" complete_nodeset="0x00000004" gp_index="235"/>
              </object>
            </object>
          </object>
        </object>
      </object>
      <object type="Package" os_index="9" cpuset="0x00000022,0x22220000,0x0" complete_cpuset="0x00000022,0x22220000,0x0" nodeset="0x00000004" complete_nodeset="0x00000004" gp_index="236">
        <object type="L3Cache" cpuset="0x00000022,0x22220000,0x0" complete_cpuset="0x00000022,0x22220000,0x0" nodeset="0x00000004" complete_nodeset="0x00000004" gp_index="237" cache_size="16777216" depth="3" cache_linesize="64" cache_associativity="16" cache_type="0">
          <object type="L2Cache" cpuset="0x00220000,0x0" complete_cpuset="0x00220000,0x0" nodeset="0x00000004" complete_nodeset="0x00000004" gp_index="238" cache_size="3145728" depth="2" cache_linesize="64" cache_associativity="12" cache_type="0">
            <object type="L1Cache" cpuset="0x00020000,0x0" complete_cpuset="0x00020000,0x0" nodeset="0x00000004" complete_nodeset="0x00000004" gp_index="239" cache_size="32768" depth="1" cache_linesize="64" cache_associativity="8" cache_type="1">
              <object type="Core" os_index="0" cpuset="0x00020000,0x0" complete_cpuset="0x00020000,0x0" nodeset="0x00000004" complete_nodeset="0x00000004" gp_index="240">
                <object type="PU" os_index="49" cpuset="0x00020000,0x0" complete_cpuset="0x00020000,0x0" nodeset="0x00000004" complete_nodeset="0x00000004" gp_index="241"/>
              </object>
            </object>
            <object type="L1Cache" cpuset="0x00200000,0x0" complete_cpuset="0x00200000,0x0" nodeset="0x00000004" complete_nodeset="0x00000004" gp_index="242" cache_size="32768" depth="1" cache_linesize="64" cache_associativity="8" cache_type="1">
              <object type="Core" os_index="1" cpuset="0x00200000,0x0" complete_cpuset="0x00200000,0x0" nodeset="0x00000004" complete_nodeset="0x00000004" gp_index="243">
                <object type="PU" os_index="53" cpuset="0x00200000,0x0" complete_cpuset="0x00200000,0x0" nodeset="0x00000004" complete_nodeset="0x00000004" gp_index="244"/>
              </object>
            </object>
          </object>
          <object type="L2Cache" cpuset="0x22000000,0x0" complete_cpuset="0x22000000,0x0" nodeset="0x00000004" complete_nodeset="0x00000004" gp_index="245" cache_size="3145728" depth="2" cache_linesize="64" cache_associativity="12" cache_type="0">
            <object type="L1Cache" cpuset="0x02000000,0x0" complete_cpuset="0x02000000,0x0" nodeset="0x00000004" complete_nodeset="0x00000004" gp_index="246" cache_size="32768" depth="1" cache_linesize="64" cache_associativity="8" cache_type="1">
              <object type="Core" os_index="2" cpuset="0x02000000,0x0" complete_cpuset="0x02000000,0x0" nodeset="0x00000004" complete_nodeset="0x00000004" gp_index="247">
                <object type="PU" os_index="57" cpuset="0x02000000,0x0" complete_cpuset="0x02000000,0x0" nodeset="0x00000004" complete_nodeset="0x00000004" gp_index="248"/>
              </object>
            </object>
            <object type="L1Cache" cpuset="0x20000000,0x0" complete_cpuset="0x20000000,0x0" nodeset="0x00000004" complete_nodeset="0x00000004" gp_index="249" cache_size="32768" depth="1" cache_linesize="64" cache_associativity="8" cache_type="1">
              <object type="Core" os_index="3" cpuset="0x20000000,0x0" complete_cpuset="0x20000000,0x0" nodeset="0x00000004" complete_nodeset="0x00000004" gp_index="250">
                <object type="PU" os_index="61" cpuset="0x20000000,0x0" complete_cpuset="0x20000000,0x0" nodeset="0x00000004" complete_nodeset="0x00000004" gp_index="251"/>
              </object>
            </object>
          </object>
          <object type="L2Cache" cpuset="0x00000022,,0x0" complete_cpuset="0x00000022,,0x0" nodeset="0x00000004" complete_nodeset="0x00000004" gp_index="252" cache_size="3145728" depth="2" cache_linesize="64" cache_associativity="12" cache_type="0">
            <object type="L1Cache" cpuset="0x00000002,,0x0" complete_cpuset="0x00000002,,0x0" nodeset="0x00000004" complete_nodeset="0x00000004" gp_index="253" cache_size="32768" depth="1" cache_linesize="64" cache_associativity="8" cache_type="1">
              <object type="Core" os_index="4" cpuset="0x00000002,,0x0" complete_cpuset="0x00000002,,0x0" nodeset="0x00000004" complete_nodeset="0x00000004" gp_index="254">
                <object type="PU" os_index="65" cpuset="0x00000002,,0x0" complete_cpuset="0x00000002,,0x0" nodeset="0x00000004" complete_nodeset="0x00000004" gp_index="255"/>
              </object>
            </object>
            <object type="L1Cache" cpuset="0x00000020,,0x0" complete_cpuset="0x00000020,,0x0" nodeset="0x00000004" complete_nodeset="0x00000004" gp_index="256" cache_size="32768" depth="1" cache_linesize="64" cache_associativity="8" cache_type="1">
              <object type="Core" os_index="5" cpuset="0x00000020,,0x0" complete_cpuset="0x00000020,,0x0" nodeset="0x00000004" complete_nodeset="0x00000004" gp_index="257">
                <object type="PU" os_index="69" cpuset="0x00000020,,0x0" complete_cpuset="0x00000020,,0x0" nodeset="0x00000004" complete_nodeset="0x00000004" gp_index="258"/>
              </object>
            </object>
          </object>
        </object>
      </object>
      <object type="Package" os_index="10" cpuset="0x00000044,0x44440000,0x0" complete_cpuset="0x00000044,0x44440000,0x0" nodeset="0x00000004" complete_nodeset="0x00000004" gp_index="259">
        <object type="L3Cache" cpuset="0x00000044,0x44440000,0x0" complete_cpuset="0x00000044,0x44440000,0x0" nodeset="0x00000004" complete_nodeset="0x00000004" gp_index="260" cache_size="16777216" depth="3" cache_linesize="64" cache_associativity="16" cache_type="0">
          <object type="L2Cache" cpuset="0x00440000,0x0" complete_cpuset="0x00440000,0x0" nodeset="0x00000004" complete_nodeset="0x00000004" gp_index="261" cache_size="3145728" depth="2" cache_linesize="64" cache_associativity="12" cache_type="0">
            <object type="L1Cache" cpuset="0x00040000,0x0" complete_cpuset="0x00040000,0x0" nodeset="0x00000004" complete_nodeset="0x00000004" gp_index="262" cache_size="32768" depth="1" cache_linesize="64" cache_associativity="8" cache_type="1">
              <object type="Core" os_index="0" cpuset="0x00040000,0x0" complete_cpuset="0x00040000,0x0" nodeset="0x00000004" complete_nodeset="0x00000004" gp_index="263">
                <object type="PU" os_index="50" cpuset="0x00040000,0x0" complete_cpuset="0x00040000,0x0" nodeset="0x00000004" complete_nodeset="0x00000004" gp_index="264"/>
              </object>
            </object>
            <object type="L1Cache" cpuset="0x00400000,0x0" complete_cpuset="0x00400000,0x0" nodeset="0x00000004" complete_nodeset="0x00000004" gp_index="265" cache_size="32768" depth="1" cache_linesize="64" cache_associativity="8" cache_type="1">
              <object type="Core" os_index="1" cpuset="0x00400000,0x0" complete_cpuset="0x00400000,0x0" nodeset="0x00000004" complete_nodeset="0x00000004" gp_index="266">
                <object type="PU" os_index="54" cpuset="0x00400000,0x0" complete_cpuset="0x00400000,0x0" nodeset="0x00000004" complete_nodeset="0x00000004" gp_index="267"/>
              </object>
            </object>
          </object>
          <object type="L2Cache" cpuset="0x44000000,0x0" complete_cpuset="0x44000000,0x0" nodeset="0x00000004" complete_nodeset="0x00000004" gp_index="268" cache_size="3145728" depth="2" cache_linesize="64" cache_associativity="12" cache_type="0">
            <object type="L1Cache" cpuset="0x04000000,0x0" complete_cpuset="0x04000000,0x0" nodeset="0x00000004" complete_nodeset="0x00000004" gp_index="269" cache_size="32768" depth="1" cache_linesize="64" cache_associativity="8" cache_type="1">
              <object type="Core" os_index="2" cpuset="0x04000000,0x0" complete_cpuset="0x04000000,0x0" nodeset="0x00000004" complete_nodeset="0x00000004" gp_index="270">
                <object type="PU" os_index="58" cpuset="0x04000000,0x0" complete_cpuset="0x04000000,0x0" nodeset="0x00000004" complete_nodeset="0x00000004" gp_index="271"/>
              </object>
            </object>
            <object type="L1Cache" cpuset="0x40000000,0x0" complete_cpuset="0x40000000,0x0" nodeset="0x00000004" complete_nodeset="0x00000004" gp_index="272" cache_size="32768" depth="1" cache_linesize="64" cache_associativity="8" cache_type="1">
              <object type="Core" os_index="3" cpuset="0x40000000,0x0" complete_cpuset="0x40000000,0x0" nodeset="0x00000004" complete_nodeset="0x00000004" gp_index="273">
                <object type="PU" os_index="62" cpuset="0x40000000,0x0" complete_cpuset="0x40000000,0x0" nodeset="0x00000004" complete_nodeset="0x00000004" gp_index="274"/>
              </object>
            </object>
          </object>
          <object type="L2Cache" cpuset="0x00000044,,0x0" complete_cpuset="0x00000044,,0x0" nodeset="0x00000004" complete_nodeset="0x00000004" gp_index="275" cache_size="3145728" depth="2" cache_linesize="64" cache_associativity="12" cache_type="0">
            <object type="L1Cache" cpuset="0x00000004,,0x0" complete_cpuset="0x00000004,,0x0" nodeset="0x00000004" complete_nodeset="0x00000004" gp_index="276" cache_size="32768" depth="1" cache_linesize="64" cache_associativity="8" cache_type="1">
              <object type="Core" os_index="4" cpuset="0x00000004,,0x0" complete_cpuset="0x00000004,,0x0" nodeset="0x00000004" complete_nodeset="0x00000004" gp_index="277">
                <object type="PU" os_index="66" cpuset="0x00000004,,0x0" complete_cpuset="0x00000004,,0x0" nodeset="0x00000004" complete_nodeset="0x00000004" gp_index="278"/>
              </object>
            </object>
            <object type="L1Cache" cpuset="0x00000040,,0x0" complete_cpuset="0x00000040,,0x0" nodeset="0x00000004" complete_nodeset="0x00000004" gp_index="279" cache_size="32768" depth="1" cache_linesize="64" cache_associativity="8" cache_type="1">
              <object type="Core" os_index="5" cpuset="0x00000040,,0x0" complete_cpuset="0x00000040,,0x0" nodeset="0x00000004" complete_nodeset="0x00000004" gp_index="280">
                <object type="PU" os_index="70" cpuset="0x00000040,,0x0" complete_cpuset="0x00000040,,0x0" nodeset="0x00000004" complete_nodeset="0x00000004" gp_index="281"/>
              </object>
            </object>
          </object>
        </object>
      </object>
      <object type="Package" os_index="11" cpuset="0x00000088,0x88880000,0x0" complete_cpuset="0x00000088,0x88880000,0x0" nodeset="0x00000004" complete_nodeset="0x00000004" gp_index="282">
        <object type="L3Cache" cpuset="0x00000088,0x88880000,0x0" complete_cpuset="0x00000088,0x88880000,0x0" nodeset="0x00000004" complete_nodeset="0x00000004" gp_index="283" cache_size="16777216" depth="3" cache_linesize="64" cache_associativity="16" cache_type="0">
          <object type="L2Cache" cpuset="0x00880000,0x0" complete_cpuset="0x00880000,0x0" nodeset="0x00000004" complete_nodeset="0x00000004" gp_index="284" cache_size="3145728" depth="2" cache_linesize="64" cache_associativity="12" cache_type="0">
            <object type="L1Cache" cpuset="0x00080000,0x0" complete_cpuset="0x00080000,0x0" nodeset="0x00000004" complete_nodeset="0x00000004" gp_index="285" cache_size="32768" depth="1" cache_linesize="64" cache_associativity="8" cache_type="1">
              <object type="Core" os_index="0" cpuset="0x00080000,0x0" complete_cpuset="0x00080000,0x0" nodeset="0x00000004" complete_nodeset="0x00000004" gp_index="286">
                <object type="PU" os_index="51" cpuset="0x00080000,0x0" complete_cpuset="0x00080000,0x0" nodeset="0x00000004" complete_nodeset="0x00000004" gp_index="287"/>
              </object>
            </object>
            <object type="L1Cache" cpuset="0x00800000,0x0" complete_cpuset="0x00800000,0x0" nodeset="0x00000004" complete_nodeset="0x00000004" gp_index="288" cache_size="32768" depth="1" cache_linesize="64" cache_associativity="8" cache_type="1">
              <object type="Core" os_index="1" cpuset="0x00800000,0x0" complete_cpuset="0x00800000,0x0" nodeset="0x00000004" complete_nodeset="0x00000004" gp_index="289">
                <object type="PU" os_index="55" cpuset="0x00800000,0x0" complete_cpuset="0x00800000,0x0" nodeset="0x00000004" complete_nodeset="0x00000004" gp_index="290"/>
              </object>
            </object>
          </object>
          <object type="L2Cache" cpuset="0x88000000,0x0" complete_cpuset="0x88000000,0x0" nodeset="0x00000004" complete_nodeset="0x00000004" gp_index="291" cache_size="3145728" depth="2" cache_linesize="64" cache_associativity="12" cache_type="0">
            <object type="L1Cache" cpuset="0x08000000,0x0" complete_cpuset="0x08000000,0x0" nodeset="0x00000004" complete_nodeset="0x00000004" gp_index="292" cache_size="32768" depth="1" cache_linesize="64" cache_associativity="8" cache_type="1">
              <object type="Core" os_index="2" cpuset="0x08000000,0x0" complete_cpuset="0x08000000,0x0" nodeset="0x00000004" complete_nodeset="0x00000004" gp_index="293">
                <object type="PU" os_index="59" cpuset="0x08000000,0x0" complete_cpuset="0x08000000,0x0" nodeset="0x00000004" complete_nodeset="0x00000004" gp_index="294"/>
              </object>
            </object>
            <object type="L1Cache" cpuset="0x80000000,0x0" complete_cpuset="0x80000000,0x0" nodeset="0x00000004" complete_nodeset="0x00000004" gp_index="295" cache_size="32768" depth="1" cache_linesize="64" cache_associativity="8" cache_type="1">
              <object type="Core" os_index="3" cpuset="0x80000000,0x0" complete_cpuset="0x80000000,0x0" nodeset="0x00000004" complete_nodeset="0x00000004" gp_index="296">
                <object type="PU" os_index="63" cpuset="0x80000000,0x0" complete_cpuset="0x80000000,0x0" nodeset="0x00000004" complete_nodeset="0x00000004" gp_index="297"/>
              </object>
            </object>
          </object>
          <object type="L2Cache" cpuset="0x00000088,,0x0" complete_cpuset="0x00000088,,0x0" nodeset="0x00000004" complete_nodeset="0x00000004" gp_index="298" cache_size="3145728" depth="2" cache_linesize="64" cache_associativity="12" cache_type="0">
            <object type="L1Cache" cpuset="0x00000008,,0x0" complete_cpuset="0x00000008,,0x0" nodeset="0x00000004" complete_nodeset="0x00000004" gp_index="299" cache_size="32768" depth="1" cache_linesize="64" cache_associativity="8" cache_type="1">
              <object type="Core" os_index="4" cpuset="0x00000008,,0x0" complete_cpuset="0x00000008,,0x0" nodeset="0x00000004" complete_nodeset="0x00000004" gp_index="300">
                <object type="PU" os_index="67" cpuset="0x00000008,,0x0" complete_cpuset="0x00000008,,0x0" nodeset="0x00000004" complete_nodeset="0x00000004" gp_index="301"/>
              </object>
            </object>
            <object type="L1Cache" cpuset="0x00000080,,0x0" complete_cpuset="0x00000080,,0x0" nodeset="0x00000004" complete_nodeset="0x00000004" gp_index="302" cache_size="32768" depth="1" cache_linesize="64" cache_associativity="8" cache_type="1">
              <object type="Core" os_index="5" cpuset="0x00000080,,0x0" complete_cpuset="0x00000080,,0x0" nodeset="0x00000004" complete_nodeset="0x00000004" gp_index="303">
                <object type="PU" os_index="71" cpuset="0x00000080,,0x0" complete_cpuset="0x00000080,,0x0" nodeset="0x00000004" complete_nodeset="0x00000004" gp_index="304"/>
              </object>
            </object>
          </object>
        </object>
      </object>
      <object type="Bridge" gp_index="305" bridge_type="0-1" depth="0" bridge_pci="0000:[60-64]">
        <object type="Bridge" gp_index="306" bridge_type="1-1" depth="1" bridge_pci="0000:[62-62]" pci_busid="0000:60:1c.0" pci_type="0604 [8086:27d0] [0000:0000] 01" pci_link_speed="0.000000">
          <info name="PCIVendor" value="Intel Corporation"/>
          <info name="PCIDevice" value="N10/ICH 7 Family PCI Express Port 1"/>
          <object type="PCIDev" gp_index="307" pci_busid="0000:62:00.0" pci_type="0200 [14e4:1639] [0014:007c] 20" pci_link_speed="0.000000">
            <info name="PCIVendor" value="Broadcom Corporation"/>
            <info name="PCIDevice" value="NetXtreme II BCM5709 Gigabit Ethernet"/>
            <object type="OSDev" gp_index="308" name="eth4" osdev_type="2">
              <info name="Address" value="00:21:5e:c4:8a:18"/>
            </object>
          </object>
          <object type="PCIDev" gp_index="309" pci_busid="0000:62:00.1" pci_type="0200 [14e4:1639] [0014:007c] 20" pci_link_speed="0.000000">
            <info name="PCIVendor" value="Broadcom Corporation"/>
            <info name="PCIDevice" value="NetXtreme II BCM5709 Gigabit Ethernet"/>
            <object type="OSDev" gp_index="310" name="eth5" osdev_type="2">
              <info name="Address" value="00:21:5e:c4:8a:1a"/>
            </object>
          </object>
        </object>
        <object type="Bridge" gp_index="311" bridge_type="1-1" depth="1" bridge_pci="0000:[63-64]" pci_busid="0000:60:1e.0" pci_type="0604 [8086:244e] [0000:0000] e1" pci_link_speed="0.000000">
          <info name="PCIVendor" value="Intel Corporation"/>
          <info name="PCIDevice" value="82801 PCI Bridge"/>
          <object type="Bridge" gp_index="312" bridge_type="1-1" depth="2" bridge_pci="0000:[64-64]" pci_busid="0000:63:00.0" pci_type="0604 [1014:0308] [0000:0000] 01" pci_link_speed="0.000000">
            <info name="PCIVendor" value="IBM"/>
            <info name="PCIDevice" value="CalIOC2 PCI-E Root Port"/>
            <object type="PCIDev" gp_index="313" pci_busid="0000:64:00.0" pci_type="0100 [1000:0062] [0014:0066] 04" pci_link_speed="0.000000">
              <info name="PCIVendor" value="LSI Logic / Symbios Logic"/>
              <info name="PCIDevice" value="SAS1078 PCI-Express Fusion-MPT SAS"/>
              <object type="OSDev" gp_index="314" name="sdb" osdev_type="0"/>
            </object>
          </object>
        </object>
      </object>
    </object>
    <object type="Group" cpuset="0xffffff00,,0x0" complete_cpuset="0xffffff00,,0x0" nodeset="0x00000008" complete_nodeset="0x00000008" gp_index="421" kind="1001" subkind="0">
      <object type="NUMANode" os_index="3" cpuset="0xffffff00,,0x0" complete_cpuset="0xffffff00,,0x0" nodeset="0x00000008" complete_nodeset="0x00000008" gp_index="315" local_memory="51271172096">
        <page_type size="4096" count="12517376"/>
        <page_type size="2097152" count="0"/>
      </object>
      <object type="Package" os_index="12" cpuset="0x11111100,,0x0" complete_cpuset="0x11111100,,0x0" nodeset="0x00000008" complete_nodeset="0x00000008" gp_index="316">
        <object type="L3Cache" cpuset="0x11111100,,0x0" complete_cpuset="0x11111100,,0x0" nodeset="0x00000008" complete_nodeset="0x00000008" gp_index="317" cache_size="16777216" depth="3" cache_linesize="64" cache_associativity="16" cache_type="0">
          <object type="L2Cache" cpuset="0x00001100,,0x0" complete_cpuset="0x00001100,,0x0" nodeset="0x00000008" complete_nodeset="0x00000008" gp_index="318" cache_size="3145728" depth="2" cache_linesize="64" cache_associativity="12" cache_type="0">
            <object type="L1Cache" cpuset="0x00000100,,0x0" complete_cpuset="0x00000100,,0x0" nodeset="0x00000008" complete_nodeset="0x00000008" gp_index="319" cache_size="32768" depth="1" cache_linesize="64" cache_associativity="8" cache_type="1">
              <object type="Core" os_index="0" cpuset="0x00000100,,0x0" complete_cpuset="0x00000100,,0x0" nodeset="0x00000008" complete_nodeset="0x00000008" gp_index="320">
                <object type="PU" os_index="72" cpuset="0x00000100,,0x0" complete_cpuset="0x00000100,,0x0" nodeset="0x00000008" complete_nodeset="0x00000008" gp_index="321"/>
              </object>
            </object>
            <object type="L1Cache" cpuset="0x00001000,,0x0" complete_cpuset="0x00001000,,0x0" nodeset="0x00000008" complete_nodeset="0x00000008" gp_index="322" cache_size="32768" depth="1" cache_linesize="64" cache_associativity="8" cache_type="1">
              <object type="Core" os_index="1" cpuset="0x00001000,,0x0" complete_cpuset="0x00001000,,0x0" nodeset="0x00000008" complete_nodeset="0x00000008" gp_index="323">
                <object type="PU" os_index="76" cpuset="0x00001000,,0x0" complete_cpuset="0x00001000,,0x0" nodeset="0x00000008" complete_nodeset="0x00000008" gp_index="324"/>
              </object>
            </object>
          </object>
          <object type="L2Cache" cpuset="0x00110000,,0x0" complete_cpuset="0x00110000,,0x0" nodeset="0x00000008" complete_nodeset="0x00000008" gp_index="325" cache_size="3145728" depth="2" cache_linesize="64" cache_associativity="12" cache_type="0">
            <object type="L1Cache" cpuset="0x00010000,,0x0" complete_cpuset="0x00010000,,0x0" nodeset="0x00000008" complete_nodeset="0x00000008" gp_index="326" cache_size="32768" depth="1" cache_linesize="64" cache_associativity="8" cache_type="1">
              <object type="Core" os_index="2" cpuset="0x00010000,,0x0" complete_cpuset="0x00010000,,0x0" nodeset="0x00000008" complete_nodeset="0x00000008" gp_index="327">
                <object type="PU" os_index="80" cpuset="0x00010000,,0x0" complete_cpuset="0x00010000,,0x0" nodeset="0x00000008" complete_nodeset="0x00000008" gp_index="328"/>
              </object>
            </object>
            <object type="L1Cache" cpuset="0x00100000,,0x0" complete_cpuset="0x00100000,,0x0" nodeset="0x00000008" complete_nodeset="0x00000008" gp_index="329" cache_size="32768" depth="1" cache_linesize="64" cache_associativity="8" cache_type="1">
              <object type="Core" os_index="3" cpuset="0x00100000,,0x0" complete_cpuset="0x00100000,,0x0" nodeset="0x00000008" complete_nodeset="0x00000008" gp_index="330">
                <object type="PU" os_index="84" cpuset="0x00100000,,0x0" complete_cpuset="0x00100000,,0x0" nodeset="0x00000008" complete_nodeset="0x00000008" gp_index="331"/>
              </object>
            </object>
          </object>
          <object type="L2Cache" cpuset="0x11000000,,0x0" complete_cpuset="0x11000000,,0x0" nodeset="0x00000008" complete_nodeset="0x00000008" gp_index="332" cache_size="3145728" depth="2" cache_linesize="64" cache_associativity="12" cache_type="0">
            <object type="L1Cache" cpuset="0x01000000,,0x0" complete_cpuset="0x01000000,,0x0" nodeset="0x00000008" complete_nodeset="0x00000008" gp_index="333" cache_size="32768" depth="1" cache_linesize="64" cache_associativity="8" cache_type="1">
              <object type="Core" os_index="4" cpuset="0x01000000,,0x0" complete_cpuset="0x01000000,,0x0" nodeset="0x00000008" complete_nodeset="0x00000008" gp_index="334">
                <object type="PU" os_index="88" cpuset="0x01000000,,0x0" complete_cpuset="0x01000000,,0x0" nodeset="0x00000008" complete_nodeset="0x00000008" gp_index="335"/>
              </object>
            </object>
            <object type="L1Cache" cpuset="0x10000000,,0x0" complete_cpuset="0x10000000,,0x0" nodeset="0x00000008" complete_nodeset="0x00000008" gp_index="336" cache_size="32768" depth="1" cache_linesize="64" cache_associativity="8" cache_type="1">
              <object type="Core" os_index="5" cpuset="0x10000000,,0x0" complete_cpuset="0x10000000,,0x0" nodeset="0x00000008" complete_nodeset="0x00000008" gp_index="337">
                <object type="PU" os_index="92" cpuset="0x10000000,,0x0" complete_cpuset="0x10000000,,0x0" nodeset="0x00000008" complete_nodeset="0x00000008" gp_index="338"/>
              </object>
            </object>
          </object>
        </object>
      </object>
      <object type="Package" os_index="13" cpuset="0x22222200,,0x0" complete_cpuset="0x22222200,,0x0" nodeset="0x00000008" complete_nodeset="0x00000008" gp_index="339">
        <object type="L3Cache" cpuset="0x22222200,,0x0" complete_cpuset="0x22222200,,0x0" nodeset="0x00000008" complete_nodeset="0x00000008" gp_index="340" cache_size="16777216" depth="3" cache_linesize="64" cache_associativity="16" cache_type="0">
          <object type="L2Cache" cpuset="0x00002200,,0x0" complete_cpuset="0x00002200,,0x0" nodeset="0x00000008" complete_nodeset="0x00000008" gp_index="341" cache_size="3145728" depth="2" cache_linesize="64" cache_associativity="12" cache_type="0">
            <object type="L1Cache" cpuset="0x00000200,,0x0" complete_cpuset="0x00000200,,0x0" nodeset="0x00000008" complete_nodeset="0x00000008" gp_index="342" cache_size="32768" depth="1" cache_linesize="64" cache_associativity="8" cache_type="1">
              <object type="Core" os_index="0" cpuset="0x00000200,,0x0" complete_cpuset="0x00000200,,0x0" nodeset="0x00000008" complete_nodeset="0x00000008" gp_index="343">
                <object type="PU" os_index="73" cpuset="0x00000200,,0x0" complete_cpuset="0x00000200,,0x0" nodeset="0x00000008" complete_nodeset="0x00000008" gp_index="344"/>
              </object>
            </object>
            <object type="L1Cache" cpuset="0x00002000,,0x0" complete_cpuset="0x00002000,,0x0" nodeset="0x00000008" complete_nodeset="0x00000008" gp_index="345" cache_size="32768" depth="1" cache_linesize="64" cache_associativity="8" cache_type="1">
              <object type="Core" os_index="1" cpuset="0x00002000,,0x0" complete_cpuset="0x00002000,,0x0" nodeset="0x00000008" complete_nodeset="0x00000008" gp_index="346">
                <object type="PU" os_index="77" cpuset="0x00002000,,0x0" complete_cpuset="0x00002000,,0x0" nodeset="0x00000008" complete_nodeset="0x00000008" gp_index="347"/>
              </object>
            </object>
          </object>
          <object type="L2Cache" cpuset="0x00220000,,0x0" complete_cpuset="0x00220000,,0x0" nodeset="0x00000008" complete_nodeset="0x00000008" gp_index="348" cache_size="3145728" depth="2" cache_linesize="64" cache_associativity="12" cache_type="0">
            <object type="L1Cache" cpuset="0x00020000,,0x0" complete_cpuset="0x00020000,,0x0" nodeset="0x00000008" complete_nodeset="0x00000008" gp_index="349" cache_size="32768" depth="1" cache_linesize="64" cache_associativity="8" cache_type="1">
              <object type="Core" os_index="2" cpuset="0x00020000,,0x0" complete_cpuset="0x00020000,,0x0" nodeset="0x00000008" complete_nodeset="0x00000008" gp_index="350">
                <object type="PU" os_index="81" cpuset="0x00020000,,0x0" complete_cpuset="0x00020000,,0x0" nodeset="0x00000008" complete_nodeset="0x00000008" gp_index="351"/>
              </object>
            </object>
            <object type="L1Cache" cpuset="0x00200000,,0x0" complete_cpuset="0x00200000,,0x0" nodeset="0x00000008" complete_nodeset="0x00000008" gp_index="352" cache_size="32768" depth="1" cache_linesize="64" cache_associativity="8" cache_type="1">
              <object type="Core" os_index="3" cpuset="0x00200000,,0x0" complete_cpuset="0x00200000,,0x0" nodeset="0x00000008" complete_nodeset="0x00000008" gp_index="353">
                <object type="PU" os_index="85" cpuset="0x00200000,,0x0" complete_cpuset="0x00200000,,0x0" nodeset="0x00000008" complete_nodeset="0x00000008" gp_index="354"/>
              </object>
            </object>
          </object>
          <object type="L2Cache" cpuset="0x22000000,,0x0" complete_cpuset="0x22000000,,0x0" nodeset="0x00000008" complete_nodeset="0x00000008" gp_index="355" cache_size="3145728" depth="2" cache_linesize="64" cache_associativity="12" cache_type="0">
            <object type="L1Cache" cpuset="0x02000000,,0x0" complete_cpuset="0x02000000,,0x0" nodeset="0x00000008" complete_nodeset="0x00000008" gp_index="356" cache_size="32768" depth="1" cache_linesize="64" cache_associativity="8" cache_type="1">
              <object type="Core" os_index="4" cpuset="0x02000000,,0x0" complete_cpuset="0x02000000,,0x0" nodeset="0x00000008" complete_nodeset="0x00000008" gp_index="357">
                <object type="PU" os_index="89" cpuset="0x02000000,,0x0" complete_cpuset="0x02000000,,0x0" nodeset="0x00000008" complete_nodeset="0x00000008" gp_index="358"/>
              </object>
            </object>
            <object type="L1Cache" cpuset="0x20000000,,0x0" complete_cpuset="0x20000000,,0x0" nodeset="0x00000008" complete_nodeset="0x00000008" gp_index="359" cache_size="32768" depth="1" cache_linesize="64" cache_associativity="8" cache_type="1">
              <object type="Core" os_index="5" cpuset="0x20000000,,0x0" complete_cpuset="0x20000000,,0x0" nodeset="0x00000008" complete_nodeset="0x00000008" gp_index="360">
                <object type="PU" os_index="93" cpuset="0x20000000,,0x0" complete_cpuset="0x20000000,,0x0" nodeset="0x00000008" complete_nodeset="0x00000008" gp_index="361"/>
              </object>
            </object>
          </object>
        </object>
      </object>
      <object type="Package" os_index="14" cpuset="0x44444400,,0x0" complete_cpuset="0x44444400,,0x0" nodeset="0x00000008" complete_nodeset="0x00000008" gp_index="362">
        <object type="L3Cache" cpuset="0x44444400,,0x0" complete_cpuset="0x44444400,,0x0" nodeset="0x00000008" complete_nodeset="0x00000008" gp_index="363" cache_size="16777216" depth="3" cache_linesize="64" cache_associativity="16" cache_type="0">
          <object type="L2Cache" cpuset="0x00004400,,0x0" complete_cpuset="0x00004400,,0x0" nodeset="0x00000008" complete_nodeset="0x00000008" gp_index="364" cache_size="3145728" depth="2" cache_linesize="64" cache_associativity="12" cache_type="0">
            <object type="L1Cache" cpuset="0x00000400,,0x0" complete_cpuset="0x00000400,,0x0" nodeset="0x00000008" complete_nodeset="0x00000008" gp_index="365" cache_size="32768" depth="1" cache_linesize="64" cache_associativity="8" cache_type="1">
              <object type="Core" os_index="0" cpuset="0x00000400,,0x0" complete_cpuset="0x00000400,,0x0" nodeset="0x00000008" complete_nodeset="0x00000008" gp_index="366">
                <object type="PU" os_index="74" cpuset="0x00000400,,0x0" complete_cpuset="0x00000400,,0x0" nodeset="0x00000008" complete_nodeset="0x00000008" gp_index="367"/>
              </object>
            </object>
            <object type="L1Cache" cpuset="0x00004000,,0x0" complete_cpuset="0x00004000,,0x0" nodeset="0x00000008" complete_nodeset="0x00000008" gp_index="368" cache_size="32768" depth="1" cache_linesize="64" cache_associativity="8" cache_type="1">
              <object type="Core" os_index="1" cpuset="0x00004000,,0x0" complete_cpuset="0x00004000,,0x0" nodeset="0x00000008" complete_nodeset="0x00000008" gp_index="369">
                <object type="PU" os_index="78" cpuset="0x00004000,,0x0" complete_cpuset="0x00004000,,0x0" nodeset="0x00000008" complete_nodeset="0x00000008" gp_index="370"/>
              </object>
            </object>
          </object>
          <object type="L2Cache" cpuset="0x00440000,,0x0" complete_cpuset="0x00440000,,0x0" nodeset="0x00000008" complete_nodeset="0x00000008" gp_index="371" cache_size="3145728" depth="2" cache_linesize="64" cache_associativity="12" cache_type="0">
            <object type="L1Cache" cpuset="0x00040000,,0x0" complete_cpuset="0x00040000,,0x0" nodeset="0x00000008" complete_nodeset="0x00000008" gp_index="372" cache_size="32768" depth="1" cache_linesize="64" cache_associativity="8" cache_type="1">
              <object type="Core" os_index="2" cpuset="0x00040000,,0x0" complete_cpuset="0x00040000,,0x0" nodeset="0x00000008" complete_nodeset="0x00000008" gp_index="373">
                <object type="PU" os_index="82" cpuset="0x00040000,,0x0" complete_cpuset="0x00040000,,0x0" nodeset="0x00000008" complete_nodeset="0x00000008" gp_index="374"/>
              </object>
            </object>
            <object type="L1Cache" cpuset="0x00400000,,0x0" complete_cpuset="0x00400000,,0x0" nodeset="0x00000008" complete_nodeset="0x00000008" gp_index="375" cache_size="32768" depth="1" cache_linesize="64" cache_associativity="8" cache_type="1">
              <object type="Core" os_index="3" cpuset="0x00400000,,0x0" complete_cpuset="0x00400000,,0x0" nodeset="0x00000008" complete_nodeset="0x00000008" gp_index="376">
                <object type="PU" os_index="86" cpuset="0x00400000,,0x0" complete_cpuset="0x00400000,,0x0" nodeset="0x00000008" complete_nodeset="0x00000008" gp_index="377"/>
              </object>
            </object>
          </object>
          <object type="L2Cache" cpuset="0x44000000,,0x0" complete_cpuset="0x44000000,,0x0" nodeset="0x00000008" complete_nodeset="0x00000008" gp_index="378" cache_size="3145728" depth="2" cache_linesize="64" cache_associativity="12" cache_type="0">
            <object type="L1Cache" cpuset="0x04000000,,0x0" complete_cpuset="0x04000000,,0x0" nodeset="0x00000008" complete_nodeset="0x00000008" gp_index="379" cache_size="32768" depth="1" cache_linesize="64" cache_associativity="8" cache_type="1">
              <object type="Core" os_index="4" cpuset="0x04000000,,0x0" complete_cpuset="0x04000000,,0x0" nodeset="0x00000008" complete_nodeset="0x00000008" gp_index="380">
                <object type="PU" os_index="90" cpuset="0x04000000,,0x0" complete_cpuset="0x04000000,,0x0" nodeset="0x00000008" complete_nodeset="0x00000008" gp_index="381"/>
              </object>
            </object>
            <object type="L1Cache" cpuset="0x40000000,,0x0" complete_cpuset="0x40000000,,0x0" nodeset="0x00000008" complete_nodeset="0x00000008" gp_index="382" cache_size="32768" depth="1" cache_linesize="64" cache_associativity="8" cache_type="1">
              <object type="Core" os_index="5" cpuset="0x40000000,,0x0" complete_cpuset="0x40000000,,0x0" nodeset="0x00000008" complete_nodeset="0x00000008" gp_index="383">
                <object type="PU" os_index="94" cpuset="0x40000000,,0x0" complete_cpuset="0x40000000,,0x0" nodeset="0x00000008" complete_nodeset="0x00000008" gp_index="384"/>
              </object>
            </object>
          </object>
        </object>
      </object>
      <object type="Package" os_index="15" cpuset="0x88888800,,0x0" complete_cpuset="0x88888800,,0x0" nodeset="0x00000008" complete_nodeset="0x00000008" gp_index="385">
        <object type="L3Cache" cpuset="0x88888800,,0x0" complete_cpuset="0x88888800,,0x0" nodeset="0x00000008" complete_nodeset="0x00000008" gp_index="386" cache_size="16777216" depth="3" cache_linesize="64" cache_associativity="16" cache_type="0">
          <object type="L2Cache" cpuset="0x00008800,,0x0" complete_cpuset="0x00008800,,0x0" nodeset="0x00000008" complete_nodeset="0x00000008" gp_index="387" cache_size="3145728" depth="2" cache_linesize="64" cache_associativity="12" cache_type="0">
            <object type="L1Cache" cpuset="0x00000800,,0x0" complete_cpuset="0x00000800,,0x0" nodeset="0x00000008" complete_nodeset="0x00000008" gp_index="388" cache_size="32768" depth="1" cache_linesize="64" cache_associativity="8" cache_type="1">
              <object type="Core" os_index="0" cpuset="0x00000800,,0x0" complete_cpuset="0x00000800,,0x0" nodeset="0x00000008" complete_nodeset="0x00000008" gp_index="389">
                <object type="PU" os_index="75" cpuset="0x00000800,,0x0" complete_cpuset="0x00000800,,0x0" nodeset="0x00000008" complete_nodeset="0x00000008" gp_index="390"/>
              </object>
            </object>
            <object type="L1Cache" cpuset="0x00008000,,0x0" complete_cpuset="0x00008000,,0x0" nodeset="0x00000008" complete_nodeset="0x00000008" gp_index="391" cache_size="32768" depth="1" cache_linesize="64" cache_associativity="8" cache_type="1">
              <object type="Core" os_index="1" cpuset="0x00008000,,0x0" complete_cpuset="0x00008000,,0x0" nodeset="0x00000008" complete_nodeset="0x00000008" gp_index="392">
                <object type="PU" os_index="79" cpuset="0x00008000,,0x0" complete_cpuset="0x00008000,,0x0" nodeset="0x00000008" complete_nodeset="0x00000008" gp_index="393"/>
              </object>
            </object>
          </object>
          <object type="L2Cache" cpuset="0x00880000,,0x0" complete_cpuset="0x00880000,,0x0" nodeset="0x00000008" complete_nodeset="0x00000008" gp_index="394" cache_size="3145728" depth="2" cache_linesize="64" cache_associativity="12" cache_type="0">
            <object type="L1Cache" cpuset="0x00080000,,0x0" complete_cpuset="0x00080000,,0x0" nodeset="0x00000008" complete_nodeset="0x00000008" gp_index="395" cache_size="32768" depth="1" cache_linesize="64" cache_associativity="8" cache_type="1">
              <object type="Core" os_index="2" cpuset="0x00080000,,0x0" complete_cpuset="0x00080000,,0x0" nodeset="0x00000008" complete_nodeset="0x00000008" gp_index="396">
                <object type="PU" os_index="83" cpuset="0x00080000,,0x0" complete_cpuset="0x00080000,,0x0" nodeset="0x00000008" complete_nodeset="0x00000008" gp_index="397"/>
              </object>
            </object>
            <object type="L1Cache" cpuset="0x00800000,,0x0" complete_cpuset="0x00800000,,0x0" nodeset="0x00000008" complete_nodeset="0x00000008" gp_index="398" cache_size="32768" depth="1" cache_linesize="64" cache_associativity="8" cache_type="1">
              <object type="Core" os_index="3" cpuset="0x00800000,,0x0" complete_cpuset="0x00800000,,0x0" nodeset="0x00000008" complete_nodeset="0x00000008" gp_index="399">
                <object type="PU" os_index="87" cpuset="0x00800000,,0x0" complete_cpuset="0x00800000,,0x0" nodeset="0x00000008" complete_nodeset="0x00000008" gp_index="400"/>
              </object>
            </object>
          </object>
          <object type="L2Cache" cpuset="0x88000000,,0x0" complete_cpuset="0x88000000,,0x0" nodeset="0x00000008" complete_nodeset="0x00000008" gp_index="401" cache_size="3145728" depth="2" cache_linesize="64" cache_associativity="12" cache_type="0">
            <object type="L1Cache" cpuset="0x08000000,,0x0" complete_cpuset="0x08000000,,0x0" nodeset="0x00000008" complete_nodeset="0x00000008" gp_index="402" cache_size="32768" depth="1" cache_linesize="64" cache_associativity="8" cache_type="1">
              <object type="Core" os_index="4" cpuset="0x08000000,,0x0" complete_cpuset="0x08000000,,0x0" nodeset="0x00000008" complete_nodeset="0x00000008" gp_index="403">
                <object type="PU" os_index="91" cpuset="0x08000000,,0x0" complete_cpuset="0x08000000,,0x0" nodeset="0x00000008" complete_nodeset="0x00000008" gp_index="404"/>
              </object>
            </object>
            <object type="L1Cache" cpuset="0x80000000,,0x0" complete_cpuset="0x80000000,,0x0" nodeset="0x00000008" complete_nodeset="0x00000008" gp_index="405" cache_size="32768" depth="1" cache_linesize="64" cache_associativity="8" cache_type="1">
              <object type="Core" os_index="5" cpuset="0x80000000,,0x0" complete_cpuset="0x80000000,,0x0" nodeset="0x00000008" complete_nodeset="0x00000008" gp_index="406">
                <object type="PU" os_index="95" cpuset="0x80000000,,0x0" complete_cpuset="0x80000000,,0x0" nodeset="0x00000008" complete_nodeset="0x00000008" gp_index="407"/>
              </object>
            </object>
          </object>
        </object>
      </object>
      <object type="Bridge" gp_index="408" bridge_type="0-1" depth="0" bridge_pci="0000:[90-94]">
        <object type="Bridge" gp_index="409" bridge_type="1-1" depth="1" bridge_pci="0000:[92-92]" pci_busid="0000:90:1c.0" pci_type="0604 [8086:27d0] [0000:0000] 01" pci_link_speed="0.000000">
          <info name="PCIVendor" value="Intel Corporation"/>
          <info name="PCIDevice" value="N10/ICH 7 Family PCI Express Port 1"/>
          <object type="PCIDev" gp_index="410" pci_busid="0000:92:00.0" pci_type="0200 [14e4:1639] [0014:007c] 20" pci_link_speed="0.000000">
            <info name="PCIVendor" value="Broadcom Corporation"/>
            <info name="PCIDevice" value="NetXtreme II BCM5709 Gigabit Ethernet"/>
            <object type="OSDev" gp_index="411" name="eth6" osdev_type="2">
              <info name="Address" value="00:21:5e:c4:86:18"/>
            </object>
          </object>
          <object type="PCIDev" gp_index="412" pci_busid="0000:92:00.1" pci_type="0200 [14e4:1639] [0014:007c] 20" pci_link_speed="0.000000">
            <info name="PCIVendor" value="Broadcom Corporation"/>
            <info name="PCIDevice" value="NetXtreme II BCM5709 Gigabit Ethernet"/>
            <object type="OSDev" gp_index="413" name="eth7" osdev_type="2">
              <info name="Address" value="00:21:5e:c4:86:1a"/>
            </object>
          </object>
        </object>
        <object type="Bridge" gp_index="414" bridge_type="1-1" depth="1" bridge_pci="0000:[93-94]" pci_busid="0000:90:1e.0" pci_type="0604 [8086:244e] [0000:0000] e1" pci_link_speed="0.000000">
          <info name="PCIVendor" value="Intel Corporation"/>
          <info name="PCIDevice" value="82801 PCI Bridge"/>
          <object type="Bridge" gp_index="415" bridge_type="1-1" depth="2" bridge_pci="0000:[94-94]" pci_busid="0000:93:00.0" pci_type="0604 [1014:0308] [0000:0000] 01" pci_link_speed="0.000000">
            <info name="PCIVendor" value="IBM"/>
            <info name="PCIDevice" value="CalIOC2 PCI-E Root Port"/>
            <object type="PCIDev" gp_index="416" pci_busid="0000:94:00.0" pci_type="0100 [1000:0062] [0014:0066] 04" pci_link_speed="0.000000">
              <info name="PCIVendor" value="LSI Logic / Symbios Logic"/>
              <info name="PCIDevice" value="SAS1078 PCI-Express Fusion-MPT SAS"/>
              <object type="OSDev" gp_index="417" name="sdc" osdev_type="0"/>
            </object>
          </object>
        </object>
      </object>
    </object>
  </object>
  <distances2 type="NUMANode" nbobjs="4" kind="5" name="NUMALatency" indexing="os">
    <indexes length="8">0 1 2 3 </indexes>
    <u64values length="30">10 26 26 26 26 10 26 26 26 26 </u64values>
    <u64values length="18">10 26 26 26 26 10 </u64values>
  </distances2>
  <support name="custom.exported_support"/>
</topology>
